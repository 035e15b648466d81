"""Send 15 requests to the app, as visitors would: python visit.py URL"""

import sys

from gradio_client import Client

client = Client(sys.argv[1], verbose=False)
for seed in range(15):
    job = client.submit("A red fox", seed, 4, 512 if seed % 2 else 256, api_name="/generate")
    print(seed, job.exception() or "ok")
