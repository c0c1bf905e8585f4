"""Times one `tutelage` command, from its start to its end."""

import os
import subprocess
import sys
import time

from benchmarks.workers.protocol import read_request, write_reply

request = read_request()
variables = os.environ | {"TUTELAGE_OUTPUT": os.path.join(request["folder"], "output")}
start = time.perf_counter()
subprocess.run([sys.executable, "-m", "tutelage", *request["words"]], cwd=request["folder"], env=variables, check=True)
write_reply(seconds=time.perf_counter() - start)
