"""Pushes page updates over WebSockets. A viewer acknowledges each frame before the next, so none are queued."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from aiohttp import WSMsgType, web
from pydantic_core import to_json

from steadfuse_services.dashboard.views.page_layout import PageContent

FRAME_INTERVAL_S = 0.5
SEND_TIMEOUT_S = 30
MAX_FRAME_INTERVAL_S = 2
MAX_RENDER_FRACTION = 0.1  # of the elapsed time, for rendering one page
MAX_VIEWERS = 200
RESENT_POINT_COUNT = 3  # A tick's command may arrive after its status.


class RenderedPage(NamedTuple):
    title: str
    html: str
    charts: list[dict[str, Any]]
    expiry_s: float  # the monotonic time at which the page is rendered again


class WebSocketPusher:
    def __init__(self) -> None:
        self.sockets: set[web.WebSocketResponse] = set()
        self._frames: dict[Hashable, RenderedPage] = {}  # shared by all viewers of a page

    async def serve_updates(
        self, request: web.Request, page_version: str, page_key: Hashable, render_content: Callable[[], PageContent]
    ) -> web.WebSocketResponse:
        """Push the frames of `page_key` until the viewer leaves. A page of another `page_version` reloads itself."""
        if len(self.sockets) >= MAX_VIEWERS:
            raise web.HTTPServiceUnavailable(text=f"{MAX_VIEWERS} pages are open already.")
        socket = web.WebSocketResponse(max_msg_size=256, timeout=1)
        previous = None
        await socket.prepare(request)
        self.sockets.add(socket)
        try:
            with suppress(TimeoutError, ConnectionError):
                while not socket.closed:
                    frame = self._get_frame(page_key, render_content)
                    async with asyncio.timeout(SEND_TIMEOUT_S):
                        await socket.send_frame(_encode_update(frame, previous, page_version), WSMsgType.TEXT)
                        await socket.receive()
                    previous = frame
                    await asyncio.sleep(frame.expiry_s - time.monotonic())
        finally:
            self.sockets.discard(socket)
            if request.transport:
                request.transport.abort()
        return socket

    async def request_reload(self, request: web.Request) -> web.WebSocketResponse:
        """Make the page reload itself."""
        await (socket := web.WebSocketResponse(timeout=1)).prepare(request)
        await socket.send_json({"page_version": None})
        return socket

    async def close(self) -> None:
        await asyncio.gather(*(socket.close(drain=False) for socket in self.sockets))

    def _get_frame(self, page_key: Hashable, render_content: Callable[[], PageContent]) -> RenderedPage:
        start_s = time.monotonic()
        self._frames = {key: frame for key, frame in self._frames.items() if frame.expiry_s > start_s}
        if page_key not in self._frames:
            cpu_start_s = time.thread_time()
            content = render_content()
            html = str(content.body)
            charts = [chart_element.spec for chart_element in content.charts]
            interval_s = max(FRAME_INTERVAL_S, (time.thread_time() - cpu_start_s) / MAX_RENDER_FRACTION)
            self._frames[page_key] = RenderedPage(
                content.title, html, charts, start_s + min(interval_s, MAX_FRAME_INTERVAL_S)
            )
        return self._frames[page_key]


def _encode_update(frame: RenderedPage, previous: RenderedPage | None, page_version: str) -> bytes:
    """Encode the changes of `frame` from `previous`: the HTML if it differs, and the new points of each line."""
    charts = frame.charts
    if previous and len(previous.charts) == len(charts):
        charts = [
            _diff_chart(chart, previous_chart) for chart, previous_chart in zip(charts, previous.charts, strict=True)
        ]
    html = None if previous and previous.html == frame.html else frame.html
    return to_json(
        {"page_version": page_version, "title": frame.title, "html": html, "charts": charts}, inf_nan_mode="null"
    )


def _diff_chart(chart: dict[str, Any], previous_chart: dict[str, Any]) -> dict[str, Any]:
    series = []
    for line, previous_line in zip(chart["series"], previous_chart["series"], strict=True):
        x = line["x"]
        previous_x = previous_line["x"]
        is_continuation = x and previous_x and previous_x[0] <= x[0] <= previous_x[-1] and "heat" not in chart
        start_index = max(bisect_left(x, previous_x[-1]) - RESENT_POINT_COUNT, 0) if is_continuation else 0
        series.append(
            line | {"from": x[0] if start_index else None, "x": x[start_index:], "y": line["y"][start_index:]}
        )
    return chart | {"series": series}
