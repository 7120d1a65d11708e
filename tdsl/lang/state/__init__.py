"""The user's Python state: what a function reads from outside, and what it leaves behind.

No mutable object from outside enters a trace. The function runs as a copy whose globals, builtins
and cells are the trace's own, and each object that it reaches is replaced by a stand-in. A stand-in
records reads and keeps writes in a journal, so the real objects stay as they were. From those
records comes a script: a small Python function that checks the reads, gathers the inputs, launches
the program and replays the writes.
"""
