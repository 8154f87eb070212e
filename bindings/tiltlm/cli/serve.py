"""`tiltlm serve`"""

import ipaddress
import logging
import os
import queue
import signal
import socket
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tiltlm.cli.derived_flags import flags_of
from tiltlm.cli.flags import EngineFlags, IgnoreTools, Plugins, with_flag_groups
from tiltlm.cli.server_log import Format, Level, logging_lines
from tiltlm.plugins import import_plugin
from tiltlm.server_limits import Limits
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import check

if TYPE_CHECKING:
    from tiltlm_engine.assets.registry import Assets

NAMED = "NAME=PATH"
LimitFlags: Any = flags_of(Limits)
_logger = logging.getLogger("tiltlm")


@with_flag_groups
def serve(
    engine: EngineFlags,
    limits: LimitFlags,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    model_name: Annotated[str | None, Option(help="The model's name for clients. Default: --model.")] = None,
    corpus: Annotated[list[str] | None, Option(metavar=NAMED, help="A corpus for clients. Repeatable.")] = None,
    head: Annotated[list[str] | None, Option(metavar=NAMED, help="A head for clients. Repeatable.")] = None,
    lexicon: Annotated[list[str] | None, Option(metavar=NAMED, help="A lexicon for clients. Repeatable.")] = None,
    vector: Annotated[list[str] | None, Option(metavar=NAMED, help="A vector for clients. Repeatable.")] = None,
    pplm_share: Annotated[float, Option(help="PPLM's share of the batch, the cache and the time.")] = 0.5,
    ignore_tools: IgnoreTools = False,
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

    limits = Limits(**vars(limits))
    log = check("--log-level", log_level.lower(), Level), check("--log-format", log_format.lower(), Format)
    assets = {"corpus": _named(corpus), "head": _named(head), "lexicon": _named(lexicon), "vector": _named(vector)}
    for module in plugin or ():
        import_plugin(module)
    with _bound(host, port) as listener, logging_lines(*log):  # a port that is taken should not wait for the model
        hangups = _catch_sighup()  # before the model loads, or an early SIGHUP would end the process
        loaded = engine.load()
        (registry := core_of(loaded).assets).register_all(assets)
        threading.Thread(target=_reload, args=[registry, assets, hangups], name="tiltlm-reload", daemon=True).start()
        shared = AsyncEngine(loaded, pplm_share=pplm_share)
        name = model_name or engine.model
        app = create_app(shared, model_name=name, revision=engine.revision, ignore_tools=ignore_tools, **vars(limits))
        config = uvicorn.Config(
            app, log_config=None, access_log=False, timeout_graceful_shutdown=int(limits.timeout) + 1
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once running requests have finished, which would make that look like a crash.
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, server.handle_exit)
        listener.listen()
        _announce(*listener.getsockname()[:2])
        server.run([listener])


def _catch_sighup() -> queue.SimpleQueue[int]:
    """A handler may interrupt code that holds any lock, so it must take none. SimpleQueue is made for that."""
    hangups = queue.SimpleQueue[int]()
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda number, _: hangups.put(number))
    return hangups


def _reload(registry: "Assets", paths: dict[str, dict[str, str]], hangups: queue.SimpleQueue[int]) -> None:
    from tiltlm_kernels.threads import work_alone

    work_alone()
    while hangups.get():
        try:
            registry.register_all(paths)
        except Exception as error:  # whatever a file does to its reader, the server goes on
            _logger.error("the reload failed, and the old files stay in use: %s", error)
        else:
            _logger.info("reloaded %d files", sum(map(len, paths.values())))


def _named(entries: list[str] | None) -> dict[str, str]:
    """A bare path is named after its file."""
    paths: dict[str, str] = {}
    for entry in entries or ():
        name, path = entry.split("=", 1) if "=" in entry else (Path(entry).name.split(".")[0], entry)
        if paths.setdefault(name, path) != path:
            raise TiltError(f"both {paths[name]} and {path} are named {name!r}; tell them apart with {NAMED}")
    return paths


def _bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        # On Windows, SO_REUSEADDR would let a second server take the same port.
        listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise TiltError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


def _announce(address: str, port: int) -> None:
    if not (ipaddress.ip_address(address).is_loopback or os.environ.get("TILTLM_API_KEY")):
        _logger.warning("anyone who can reach this port can use the server; set TILTLM_API_KEY")
    _logger.info("serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
