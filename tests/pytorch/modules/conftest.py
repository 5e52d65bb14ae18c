import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*.py"]
collect_ignore = ["fine_tuning.py"]  # a script, which needs Transformers
