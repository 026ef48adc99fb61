from pipeloom.cli.main import main

main()
