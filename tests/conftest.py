import os

# Tests run in parallel, one process per core, and download nothing.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"
