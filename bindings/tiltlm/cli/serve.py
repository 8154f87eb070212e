"""The `tiltlm serve` command: runs the OpenAI-compatible server under uvicorn."""

import contextlib
import datetime
import ipaddress
import json
import logging
import os
import queue
import signal
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from tiltlm.args import ServerLimits
from tiltlm.cli.flags import EngineFlags, IgnoreTools, Plugins, flags_from_fields, with_flag_groups
from tiltlm.cli.terminal import printable
from tiltlm.plugins import import_plugin
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import check

if TYPE_CHECKING:
    from tiltlm.presets import Presets
    from tiltlm_engine.assets.registry import Assets

NAME_PATH = "NAME=PATH"
LimitFlags: Any = flags_from_fields(ServerLimits)
_logger = logging.getLogger("tiltlm")
LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]
MAX_QUEUED_LINES = 10_000


@with_flag_groups
def serve(
    engine: EngineFlags,
    limits: LimitFlags,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    model_name: Annotated[str | None, Option(help="The model's name for clients. Default: --model.")] = None,
    preset: Annotated[
        list[str] | None, Option(metavar=NAME_PATH, help="A preset, which clients choose as their model. Repeatable.")
    ] = None,
    corpus: Annotated[list[str] | None, Option(metavar=NAME_PATH, help="A corpus for clients. Repeatable.")] = None,
    head: Annotated[list[str] | None, Option(metavar=NAME_PATH, help="A head for clients. Repeatable.")] = None,
    lexicon: Annotated[list[str] | None, Option(metavar=NAME_PATH, help="A lexicon for clients. Repeatable.")] = None,
    vector: Annotated[list[str] | None, Option(metavar=NAME_PATH, help="A vector or a trait. Repeatable.")] = None,
    classifier: Annotated[
        list[str] | None, Option(metavar="NAME=MODEL", help="A text classifier for clients' Verify. Repeatable.")
    ] = None,
    pplm_share: Annotated[float, Option(help="PPLM's share of the batch, the cache and the time.")] = 0.5,
    ignore_tools: IgnoreTools = False,
    hidden_states: Annotated[bool, Option("--hidden-states", help="Let clients read /v1/hidden_states.")] = False,
    log_level: Annotated[str, Option(help="debug, info, warning or error. At info, a line for each request.")] = "info",
    log_format: Annotated[str, Option(help="text or json.")] = "text",
    plugin: Plugins = None,
) -> None:
    """Run an OpenAI-compatible server, with a page to try controls. TILTLM_API_KEY sets its key.

    Each flag can also come from the environment, as --max-queue from TILTLM_MAX_QUEUE. SIGHUP reads the files again.
    """
    try:
        import uvicorn

        from tiltlm.server import create_app
    except ModuleNotFoundError as error:
        raise TiltError(f"the server needs {error.name}; install tiltlm with its `serve` extra") from None
    from tiltlm.async_engine import AsyncEngine
    from tiltlm.engine import core_of
    from tiltlm.presets import Presets, load_presets

    limits = ServerLimits(**vars(limits))
    logs = check("--log-level", log_level.lower(), LogLevel), check("--log-format", log_format.lower(), LogFormat)
    asset_flags = {"corpus": corpus, "head": head, "lexicon": lexicon, "vector": vector}
    paths = {kind: _parse_named_paths(entries) for kind, entries in asset_flags.items()}
    classifiers = _parse_named_paths(classifier)
    for module in plugin or ():
        import_plugin(module)
    name, unchecked = model_name or engine.model, load_presets(_parse_named_paths(preset))
    if name in unchecked:
        raise TiltError(f"the model and {unchecked[name].path} are both named {name!r}; use --preset {NAME_PATH}")
    with _bind_socket(host, port) as listener, _server_logging(*logs):  # a busy port fails before loading
        hangups = _catch_sighup()  # before the model loads, or an early SIGHUP would end the process
        llm = engine.load()
        (assets := core_of(llm).assets).register_all(paths)
        for classifier_name, source in classifiers.items():
            llm.register(classifier_name, source, kind="classifier")
        presets = Presets(unchecked, llm)
        reloaded = assets, paths, hangups, presets
        threading.Thread(target=_reload_loop, args=reloaded, name="tiltlm-reload", daemon=True).start()
        served = AsyncEngine(llm, pplm_share=pplm_share)
        app = create_app(
            served,
            model_name=name,
            revision=engine.revision,
            ignore_tools=ignore_tools,
            hidden_states=hidden_states,
            presets=presets,
            **vars(limits),
        )
        grace = int(limits.timeout) + 1
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=grace))
        # uvicorn raises the signal again once running requests have finished, which would make that look like a crash.
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, server.handle_exit)
        listener.listen()
        _log_address(*listener.getsockname()[:2])
        server.run([listener])


def _catch_sighup() -> queue.SimpleQueue[int]:
    """Returns a queue that gets an item at each SIGHUP. A handler must take no lock, and SimpleQueue is reentrant."""
    hangups = queue.SimpleQueue[int]()
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda number, _: hangups.put(number))
    return hangups


def _reload_loop(
    registry: "Assets",
    paths: dict[str, dict[str, str]],
    hangups: queue.SimpleQueue[int],
    presets: "Presets | None" = None,
) -> None:
    """Reloads the assets at each SIGHUP, and then the presets, which may name them. It runs on a background thread."""
    from tiltlm_kernels.native import disable_omp_threads

    disable_omp_threads()  # a second OpenMP thread pool would slow decoding
    while hangups.get():
        try:
            registry.register_all(paths)
            errors = presets.reload() if presets else []
        except Exception as error:  # no bad file may stop the server
            _logger.error("the reload failed, and the old files stay in use: %s", error)
        else:
            for cause in errors:
                _logger.error("a preset's reload failed, and the old files stay in use for it: %s", cause)
            _logger.info("reloaded %d files", sum(map(len, paths.values())) + len(presets or ()) - len(errors))


def _parse_named_paths(entries: list[str] | None) -> dict[str, str]:
    """Parses NAME=PATH entries into paths by name. A bare path is named after its file."""
    paths: dict[str, str] = {}
    for entry in entries or ():
        name, path = entry.split("=", 1) if "=" in entry else (Path(entry).name.split(".")[0], entry)
        if paths.setdefault(name, path) != path:
            raise TiltError(f"both {paths[name]} and {path} are named {name!r}; tell them apart with {NAME_PATH}")
    return paths


def _bind_socket(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        # On Windows, SO_REUSEADDR would let a second server take the same port.
        listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise TiltError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def _log_address(address: str, port: int) -> None:
    if not (ipaddress.ip_address(address).is_loopback or os.environ.get("TILTLM_API_KEY")):
        _logger.warning("anyone who can reach this port can use the server; set TILTLM_API_KEY")
    _logger.info("serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)


class _QueuedHandler(logging.Handler):
    """Queues lines for a writer thread, so that a stalled reader blocks no request. A full queue drops lines."""

    def __init__(self, as_json: bool) -> None:
        """Creates a log handler that queues lines for a writer thread, so that a blocked stderr stalls no request."""
        super().__init__()
        self._as_json, self.lines = as_json, queue.Queue[str | None](MAX_QUEUED_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        """Queues the record as text or JSON, or drops it if the queue is full. `facts` are an access log's fields."""
        timestamp = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        level, text = record.levelname.lower(), self.format(record)
        entry = {"time": timestamp, "level": level, **getattr(record, "facts", {"message": text})}
        with contextlib.suppress(queue.Full):
            self.lines.put_nowait(json.dumps(entry) if self._as_json else printable(f"{timestamp} {level} {text}"))

    def write_queued_lines(self) -> None:
        for line in iter(self.lines.get, None):
            data = f"{line}\n".encode()
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


@contextlib.contextmanager
def _server_logging(level: LogLevel, log_format: LogFormat) -> Iterator[None]:
    """Installs the handler for the rest of the process. Leaving the block flushes the queued lines."""
    handler = _QueuedHandler(log_format == "json")
    for name, min_level in (("tiltlm", level), ("uvicorn", "error" if level == "error" else "warning")):
        logging.getLogger(name).handlers = [handler]
        logging.getLogger(name).setLevel(min_level.upper())
    (writer := threading.Thread(target=handler.write_queued_lines, name="tiltlm-log", daemon=True)).start()
    try:
        yield
    finally:
        with contextlib.suppress(queue.Full):
            handler.lines.put(None, timeout=1)
        writer.join(1)
