"""The dashboard beside a watched script, in a process of its own that ends with the script's."""

import json
import os
import time

from cockpit.child_process import connect_to_parent
from cockpit.dashboard import serve


def main(folder: str, port: str, parent: str) -> None:
    _, answers = connect_to_parent()
    try:
        server = serve(folder, port=int(port))
    except (OSError, ValueError) as error:
        answers.write(json.dumps({"error": str(error)}).encode() + b"\n")
        return
    answers.write(json.dumps({"url": server.url}).encode() + b"\n")
    # The pipe does not tell, since it closes when the command turns into the script.
    while os.getppid() == int(parent):
        time.sleep(0.2)
    server.stop()
