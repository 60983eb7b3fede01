"""The reader's worker: it serves if it is probed, stays if it follows demand, and otherwise finishes at once."""

import os
import signal

if "AUTOSCALER_PORT" in os.environ:
    from http.server import BaseHTTPRequestHandler
    from socketserver import TCPServer

    class Healthy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    TCPServer(("127.0.0.1", int(os.environ["AUTOSCALER_PORT"])), Healthy).serve_forever()
elif "AUTOSCALER_ADDRESS" in os.environ:
    signal.pause()
print("done")
