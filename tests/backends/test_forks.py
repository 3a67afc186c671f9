"""A child that is forked at any moment can start a runtime of its own, and no fork deadlocks."""

import os
import textwrap

import pytest
from fresh_process import run_program

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

PRELUDE = """
import faulthandler, os, sys, threading, traceback
import numpy as np, tensact as ta
from tensact.backends.fusion.settings import FusionSettings

def large_op(s):
    assert s.norm_squared(s.ones(1 << 20)).item() == 1 << 20

def product(s):
    assert np.all((s.ones((300, 300)) @ s.ones((300, 300))).get() == 300)

def fused_loop(s):
    total = ((s.ones(1 << 20) * 2 + 1) * 3).sum()
    assert total.item() == 9 << 20
    s.sync()
    assert s.device._runtime.stats().sessions[0].fused_loops

def kernel(s):
    @ta.register(f"double_{os.getpid()}")
    def double(out: ta.OutputTensor, x: ta.InputTensor):
        ta.foreach(lambda i: 2 * x[i], out)
    out = s.call(double, s.ones(1 << 18), out=s.zeros(1 << 18))
    assert out.sum().item() == 2 << 18

def narrow_floats(s):
    assert s.ones(4).astype("bfloat16").astype("float32").sum().item() == 4

def worker(s):
    remote = s.device._runtime.spawn("cpu", placement="process").session()
    class Unnamed: answer = 7
    assert remote.submit(lambda _: Unnamed.answer).result(60) == 7

def blas_limit(s):
    ta.Runtime(blas_threads=1).close()

EVERYTHING = fused_loop, large_op, product, kernel, narrow_floats, worker, blas_limit

def use(*jobs):
    with ta.Runtime() as rt:
        rt._fusion = FusionSettings(eager=True, hold_seconds=600)
        s = rt.spawn(threads=2).session()
        for job in jobs:
            job(s)

def start_child(work):
    if pid := os.fork():
        return pid
    try:
        threading.setprofile(None)
        faulthandler.dump_traceback_later(60, exit=True)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


def run(source, *arguments, **options):
    return run_program(PRELUDE + textwrap.dedent(source), *arguments, **options)


@pytest.mark.parametrize(
    ("job", "module", "function"),
    [
        ("large_op", "llvmlite.ir.builder", "<module>"),
        ("large_op", "llvmlite.binding.executionengine", "finalize_object"),
        ("fused_loop", "llvmlite.binding.targets", "emit_object"),
        ("narrow_floats", "ml_dtypes._finfo", "<module>"),
        ("worker", "tensact.actors.remote.proxy", "<module>"),
        ("kernel", "tensact.backends.kernels.specs", "<module>"),
        ("blas_limit", "threadpoolctl", "set_num_threads"),
    ],
)
def test_a_fork_in_the_middle_of_an_import_or_a_compile(job, module, function):
    source = """
        job, *moment = sys.argv[1:]
        reached, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)

        def stop_at_the_moment(frame, event, _):
            if [frame.f_globals.get("__name__"), frame.f_code.co_name] == moment:
                reached.set()
                assert forking.wait(60)
            if reached.is_set():
                sys.setprofile(None)

        threading.setprofile(stop_at_the_moment)
        user = threading.Thread(target=use, args=[globals()[job]])
        user.start()
        assert reached.wait(20)
        print(exit_code(start_child(lambda: use(*EVERYTHING))))
        user.join()
    """
    assert run(source, job, module, function) == ["0"]


def test_forks_while_sessions_are_never_out_of_blas():
    source = """
        with ta.Runtime(blas_threads=2) as rt:
            device, done, started = rt.spawn(), threading.Event(), threading.Barrier(3)

            def multiply(backend):
                x = np.ones((400, 400))
                started.wait(60)
                while not done.is_set():
                    assert backend.matmul(x, x)[0, 0] == 400

            loops = [device.session().submit(multiply) for _ in range(2)]
            started.wait(60)
            print({exit_code(start_child(lambda: use(product))) for _ in range(10)})
            done.set()
            for loop in loops:
                loop.result(60)
    """
    assert run(source) == ["{0}"]


def test_a_fork_while_another_thread_holds_every_process_wide_lock():
    source = """
        import cloudpickle, pykka
        from llvmlite.binding import ffi
        from tensact.backends.system import blas
        from tensact.backends.cpu.generator import code_cache

        held, forked = threading.Event(), threading.Event()

        def hold():
            with pykka.ActorRegistry._actor_refs_lock, blas._lock, code_cache._compile_lock:
                with cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_LOCK:
                    with ffi.lib._lock:
                        held.set()
                        forked.wait(60)

        threading.Thread(target=hold).start()
        assert held.wait(60)
        child = start_child(lambda: use(*EVERYTHING))
        forked.set()
        print(exit_code(child))
    """
    assert run(source) == ["0"]


def test_a_child_uses_a_back_end_that_its_parent_had_entered():
    source = """
        backend = ta.CpuBackend(2)

        def fork_here(session):
            x = np.ones(1 << 21)
            session.exp(x)

            def work():
                assert np.allclose(session.exp(x), np.e)
                for _ in range(4):
                    threading.Thread(target=backend.with_backend_session, args=[hold]).start()
                inside.wait(20)

            return exit_code(start_child(work))

        inside = threading.Barrier(5)
        hold = lambda _: inside.wait(20)
        with ta.Runtime() as rt:
            device = rt.spawn(backend)
            sessions = [device.session() for _ in range(6)]
            print(sessions[0].submit(fork_here).result(60))
    """
    assert run(source) == ["0"]


def test_two_submit_functions_fork_at_once_while_the_app_is_in_an_import(tmp_path):
    (tmp_path / "app.py").write_text(
        textwrap.dedent("""
            from __main__ import *
            together = threading.Barrier(2)

            def fork(_):
                together.wait(60)
                return exit_code(start_child(work))

            def work():
                import app
                use(product)

            with ta.Runtime() as rt:
                device = rt.spawn()
                print([f.result(20) for f in [device.session().submit(fork) for _ in range(2)]])
        """)
    )
    assert run("import app", cwd=tmp_path) == ["[0, 0]"]


@pytest.mark.parametrize("wait", ["import forker", "__main__.forked.wait(60)"])
def test_a_fork_during_an_import_that_a_sessions_import_waits_for(tmp_path, wait):
    (tmp_path / "waiter.py").write_text(
        f"import __main__\n__main__.waiting.set()\n{wait}\nANSWER = 7\n"
    )
    (tmp_path / "forker.py").write_text(
        textwrap.dedent("""
            from __main__ import *
            answer = session.submit(lambda _: __import__("waiter").ANSWER)
            assert waiting.wait(60)

            def work():
                forked.set()
                assert __import__("waiter").ANSWER == 7

            child = start_child(work)
            forked.set()
            print(exit_code(child))
        """)
    )
    source = """
        from tensact.backends.system import forks
        forks._BLOCKED_PATIENCE_SECONDS = 0.1
        forks._PATIENCE_SECONDS = float(sys.argv[1])
        waiting, forked = threading.Event(), threading.Event()
        with ta.Runtime() as rt:
            session = rt.spawn().session()
            import forker
            print(forker.answer.result(60))
    """
    patience = 600 if wait == "import forker" else 0.2
    assert run(source, patience, cwd=tmp_path) == ["0", "7"]
