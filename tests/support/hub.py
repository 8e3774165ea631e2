"""A stand-in for the hub, on loopback, on which everything is gated."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def serving(handler, tls=None):
    """Serve HTTP on loopback with this handler, and yield the port."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    handler.log_message = lambda *arguments: None
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}).start()
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def hub():
    """Yield the address of a hub that lets only the token `hf_good` in."""

    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            is_let_in = self.headers.get("Authorization") == "Bearer hf_good"
            self.send_response(200 if is_let_in else 401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with serving(Gate) as port:
        yield f"http://127.0.0.1:{port}"
