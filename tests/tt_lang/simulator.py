"""Runs modules on tt-lang-sim, one pickled request after another.

It is a process of its own, since importing the simulator makes `torch.bfloat16` mean float32.
"""

import contextlib
import io
import pickle
import runpy
import sys
import traceback
import warnings


def serve():
    import torch
    from ttl.sim import context, program, trace, ttlang_sim, ttnn

    ttlang_sim.setup_simulator_imports()
    torch.set_num_threads(1)
    empty = ttnn.empty

    def poisoned(*args):
        tensor = empty(*args)
        tensor.to_torch().fill_(torch.nan)
        return tensor

    ttnn.empty = poisoned

    def run(path, arrays, l1_bytes):
        context.reset_context()
        program.set_max_l1_bytes(l1_bytes)
        trace.set_tracing(frozenset({"copy", "pipe", "operation"}))
        tensors = [ttnn.from_torch(torch.tensor(x), getattr(ttnn, dtype)) for x, dtype in arrays]
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # too much L1 and too many buffers are only warnings
            results = runpy.run_path(path)["run"](ttnn.open_device(), *tensors)
        assert type(results) is tuple
        events = [(x.event, x.kernel, x.data) for x in context.get_context().trace_events]
        return [(ttnn.to_torch(x).numpy(), str(x.dtype)) for x in results], events

    while sys.stdin.buffer.peek(1):
        request, printed = pickle.load(sys.stdin.buffer), io.StringIO()
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                reply = run(*request)
        except Exception:
            reply = printed.getvalue()[:3000] + traceback.format_exc(-3)[-3000:]
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
