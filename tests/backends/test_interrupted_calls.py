"""Ctrl-C at any point of a split, a BLAS limit or a compile leaves nothing stuck."""

import textwrap
from pathlib import Path

from fresh_process import run_program

PRELUDE = """
import itertools, sys, threading
import numpy as np, tensact as ta

def interrupted_at(step, call):
    '''Raise KeyboardInterrupt before that line of `call`, in whichever library it is.'''
    steps = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(steps) > step

def on_another_thread(call):
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(30)
    return results.pop()

sys.unraisablehook = lambda _: None  # A line may be in a weak reference's callback.
"""


def run(source):
    return run_program(PRELUDE + textwrap.dedent(source))


def test_a_split():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from tensact.backends.system.threads import ThreadPolicy

        for step in itertools.count():
            policy, ran = ThreadPolicy(4), []
            split = lambda: policy.split(4 << 18, lambda start, _: ran.append(start))
            was_cut = interrupted_at(step, lambda: (split(), policy._close()))
            starts = on_another_thread(lambda: policy.split(4 << 18, min))
            assert starts == [n << 18 for n in range(4)]
            on_another_thread(policy._close)
            assert len(ran) == len(set(ran))
            if not was_cut:
                break
        unrelated = on_another_thread(lambda: ThreadPoolExecutor().submit(int).result())
        print(step > 30, len(ran), unrelated)
    """
    assert run(source) == ["True 4 0"]


def test_a_blas_limit():
    source = """
        import threadpoolctl
        from tensact.backends.system import blas

        counts = lambda: [each["num_threads"] for each in threadpoolctl.threadpool_info()]
        before = counts()
        for step in itertools.count():
            limit = object.__new__(blas.BlasLimit)
            was_cut = interrupted_at(step, lambda: (limit.__init__(1), limit.release()))
            on_another_thread(limit.release)
            limit.release()
            assert counts() == before
            if not was_cut:
                break
        print(step > 30)
    """
    assert run(source) == ["True"]


def test_the_main_thread_runs_no_line_of_llvmlites_import_or_of_a_compile():
    source = """
        sys.path.append(sys.argv[1])
        from loop_samples import Case

        entered = set()

        def note(frame, event, _):
            module = frame.f_globals.get("__name__") or ""
            is_import = module.startswith("llvmlite") and frame.f_code.co_name == "<module>"
            takes_lock = module == "llvmlite.binding.ffi" or frame.f_code.co_name == "acquire"
            if is_import or (takes_lock and module.startswith("llvmlite")):
                entered.add(module)

        x = np.ones(1 << 18)
        case = Case(x.shape)
        copy = case.store(case.load(x))
        assert "llvmlite" not in sys.modules
        with ta.CpuBackend(1).scope() as session:
            sys.setprofile(note)
            total = session.norm_squared(x)
            session.run_loop(case.call())
            sys.setprofile(None)
        print(total, copy.sum(), entered)
    """
    printed = run_program(PRELUDE + textwrap.dedent(source), Path(__file__).parent)
    assert printed == ["262144.0 262144.0 set()"]
