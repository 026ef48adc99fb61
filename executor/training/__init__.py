"""`pipeloom run`: trains, evaluates or rehearses a plan on its ranks.

`preparing` checks a request and makes a `Run` of it, `session` is what each rank does with that,
and `running` starts the ranks and sums up.
"""
