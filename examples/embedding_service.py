"""Serve sentence embeddings over HTTP, from uvicorn workers that share one copy of the model.

python examples/embedding_service.py [--model FOLDER] [--device cuda:0] [--port 8000]
"""

import argparse
import asyncio
import contextlib
import hashlib
import os
import sys
from collections.abc import AsyncIterator
from typing import Any, Literal

import uvicorn
from embedding_model import MODEL, Embedder, Embedding
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from model_folder import ModelError, find_model
from pydantic import BaseModel, Field
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

import tensact as ta

# Each uvicorn worker is a new process, so it finds its settings in this variable, as JSON.
SETTINGS = "EMBEDDING_SETTINGS"
RETRY_SOON = {"Retry-After": "1"}


class Settings(BaseModel):
    model: str = MODEL
    device: str = "cpu"
    placement: Literal["process", "ray"] = "process"
    max_pending: int = 256


class Query(BaseModel):
    text: str = Field(min_length=1, max_length=10_000)
    timeout: float = Field(default=30, gt=0, le=60)


def open_model(rt: ta.Runtime, settings: Settings) -> tuple[ta.Device, ta.ActorHandle]:
    """The first process to get here starts the device and loads the model. The others attach."""
    if settings.placement == "ray":
        import ray

        if not ray.is_initialized():  # A single uvicorn worker runs in the parent process.
            ray.init(address="auto")  # The cluster at RAY_ADDRESS, or on this machine.
    folder = find_model(settings.model).resolve()
    # Whoever gives the same name gets the same object, so another model needs another name.
    name = "embeddings-" + hashlib.sha256(f"{folder} {settings.device}".encode()).hexdigest()[:8]
    device = rt.spawn(settings.device, placement=settings.placement, name=name)
    model = device.host(
        lambda session: Embedder(session, folder), name="model", max_pending=settings.max_pending
    )
    return device, model


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
    settings = Settings.model_validate_json(os.environ.get(SETTINGS, "{}"))
    async with ta.Runtime() as rt:
        device, model = await asyncio.to_thread(open_model, rt, settings)
        # uvicorn resumes this only once it has answered the requests that it accepted.
        yield {"rt": rt, "device": device, "model": model}


app = FastAPI(title="Embeddings", lifespan=lifespan)
app.add_middleware(RequestBodyLimitMiddleware, max_body_size=1 << 17)


@app.post("/embed")
async def embed(query: Query, request: Request) -> JSONResponse:
    try:
        async with asyncio.timeout(query.timeout):
            try:
                vector, batch = await call_model(request, query.text)
            except ta.DeviceLost:  # Embedding is safe to repeat. This call waits for the restart.
                vector, batch = await call_model(request, query.text)
    except TimeoutError:
        raise HTTPException(504, f"no answer within {query.timeout} s") from None
    except ta.RuntimeStateError as error:  # Such as Overloaded, or DeviceLost again.
        raise HTTPException(503, str(error), RETRY_SOON) from None
    except ValueError as error:  # The model refused this text. The rest of its batch went on.
        raise HTTPException(422, str(error)) from None
    return JSONResponse({"vector": vector.tolist(), "batch": batch, "app_pid": os.getpid()})


async def call_model(request: Request, text: str) -> Embedding:
    """If the client leaves or the deadline passes, a text that still waits is never computed."""
    call = request.state.model.embed(text)
    leaving = asyncio.create_task(request.receive())  # After the body, only a disconnect can come.
    try:
        await asyncio.wait([call, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not call.done():
            raise HTTPException(499, "the client has left")
        return call.result()
    finally:
        call.cancel()
        leaving.cancel()


@app.get("/ready")
async def ready(request: Request) -> JSONResponse:
    """Statistics never wait, so this answers while the device is busy or restarting."""
    actors = [actor for device in request.state.rt.stats().devices for actor in device.actors]
    report = {
        "ready": any(actor.ready for actor in actors),
        "pending": sum(actor.pending_calls for actor in actors),
        "app_pid": os.getpid(),
        "device_pid": request.state.device.pid,
    }
    return JSONResponse(report) if report["ready"] else JSONResponse(report, 503, RETRY_SOON)


@app.exception_handler(RequestValidationError)
async def refuse(_: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, and so fails on NaN or on broken Unicode."""
    reasons = (f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
    return JSONResponse({"detail": "; ".join(reasons)}, 422)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", help="a folder, or a name on Hugging Face (default %(default)s)")
    add("--device", help="cpu (default), cuda:N or auto")
    add("--placement", choices=("process", "ray"), help="default process; ray joins a cluster")
    add("--max-pending", type=int, help="unanswered texts for each worker (default %(default)s)")
    add("--workers", type=int, default=2, help="uvicorn workers (default 2)")
    add("--host", default="127.0.0.1", help="the address to listen on (default %(default)s)")
    add("--port", type=int, default=8000, help="default 8000")
    parser.set_defaults(**Settings().model_dump())
    args, others = parser.parse_known_args(argv)
    if others:
        parser.error(f"unknown: {' '.join(others)}; to search by meaning, see embedding_search.py")
    for flag, most in [("workers", 64), ("port", 65535)]:
        if not 1 <= getattr(args, flag) <= most:
            parser.error(f"--{flag} must be from 1 to {most}, not {getattr(args, flag)}")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    # This process attaches too. So a bad model is reported once, and the model outlives any worker.
    with ta.Runtime() as rt:
        try:
            folder = find_model(args.model)
            settings = Settings(**vars(args) | {"model": str(folder)})
            _device, _model = open_model(rt, settings)
        except (ModelError, ta.TensactError, ImportError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        os.environ[SETTINGS] = settings.model_dump_json()
        host = f"[{args.host}]" if ":" in args.host else args.host
        print(
            f"{args.model} is loaded. Try:\n  curl http://{host}:{args.port}/embed "
            """-H 'Content-Type: application/json' -d '{"text": "How do I bake bread?"}'""",
            flush=True,
        )
        uvicorn.run(
            "embedding_service:app",
            host=args.host,
            port=args.port,
            workers=args.workers,
            access_log=False,
            timeout_graceful_shutdown=65,  # Past every deadline, for a client that never finishes.
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
