"""Waits for a freshly started service, then fetches the dashboard's files and one simulation."""

import json
import re
import sys
import time
from urllib.parse import urljoin
from urllib.request import ProxyHandler, Request, build_opener

address = sys.argv[1]
fetch = build_opener(ProxyHandler({})).open
deadline = time.monotonic() + 60
while True:
    try:
        page = fetch(address).read().decode()
        break
    except OSError:
        if time.monotonic() > deadline:
            raise
        time.sleep(0.2)
files = re.findall(r'(?:src|href)="([^"#]+)"', page)
assert files and all(fetch(urljoin(address, file)).read() for file in files)
body = json.dumps({"model": "llama3-8b", "pp": 4}).encode()
reply = fetch(Request(f"{address}/v1/simulate", body, {"Content-Type": "application/json"}))
print(f"Served {len(files)} files, and a step of {json.load(reply)['step_ms']:.0f} ms.")
