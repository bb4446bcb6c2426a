"""The HTTP routes, and the middleware that controls access to them."""

import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import TypeAdapter, ValidationError

from steadfuse.errors import SteadfuseError
from steadfuse.messages.alarms import Event
from steadfuse.timestamps import MAX_TIME_US
from steadfuse.validation import format_first_error
from steadfuse_edge.result_columns import ResultColumns
from steadfuse_services.dashboard import authentication, csv_export
from steadfuse_services.dashboard.event_log_writer import EventLogWriter
from steadfuse_services.dashboard.mqtt_client import DashboardMqttClient
from steadfuse_services.dashboard.operator_actions import submit_action
from steadfuse_services.dashboard.prometheus import PrometheusCollector
from steadfuse_services.dashboard.state import DashboardState
from steadfuse_services.dashboard.views import asset, events, fleet, models, page_layout
from steadfuse_services.dashboard.views.page_layout import PageContent, build_url
from steadfuse_services.dashboard.websocket import WebSocketPusher
from steadfuse_services.pages.report import SCRIPT_FILES, STATIC_DIRECTORY, STYLE_FILES
from steadfuse_services.runtime.runner import get_time_us

DASHBOARD_STATIC_DIRECTORY = Path(__file__).with_name("static")
BUNDLES = {
    "/steadfuse.css": (
        "text/css",
        [*(STATIC_DIRECTORY / name for name in STYLE_FILES), DASHBOARD_STATIC_DIRECTORY / "live.css"],
    ),
    "/steadfuse.js": (
        "text/javascript",
        [*(STATIC_DIRECTORY / name for name in SCRIPT_FILES), DASHBOARD_STATIC_DIRECTORY / "live.js"],
    ),
    "/icon.svg": ("image/svg+xml", [DASHBOARD_STATIC_DIRECTORY / "icon.svg"]),
}
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
MAX_REQUEST_BYTES = 16 << 10
EXPORT_BATCH_SIZE = 2000
FORM_ADAPTER = TypeAdapter(dict[str, str])
USER_KEY = web.RequestKey("user", str)


class DashboardRoutes:
    def __init__(self, dashboard: DashboardState, mqtt_client: DashboardMqttClient, log_writer: EventLogWriter) -> None:
        config = dashboard.context.config
        self.dashboard = dashboard
        self.mqtt_client = mqtt_client
        self.log_writer = log_writer
        self.pusher = WebSocketPusher()
        self.authenticator = authentication.Authenticator(
            dashboard.passwords, config.dashboard.guests, log_writer.event_log.secret, dashboard.context.error_log
        )
        self.page_version = (
            f"{version('steadfuse')} {dashboard.model_id} {dashboard.context.group_id} {config.controller is None}"
        )
        self._bundles = {path: b"\n".join(map(Path.read_bytes, files)) for path, (_, files) in BUNDLES.items()}
        self.app = web.Application(middlewares=[self._check_access], client_max_size=MAX_REQUEST_BYTES)
        self.app.on_response_prepare.append(_add_security_headers)
        self.app.on_shutdown.append(lambda _: self.pusher.close())
        self.app.add_routes(
            [
                web.get("/", self.handle_home),
                web.get("/fleet", self.handle_fleet),
                web.get("/asset", self.handle_asset),
                web.get("/models", self.handle_models),
                web.get("/events", self.handle_events),
                web.get("/events.csv", self.handle_events_csv),
                web.get("/alarm", self.handle_alarm),
                web.get("/alarm.csv", self.handle_alarm_csv),
                web.get("/metrics", self.handle_metrics),
                web.get("/login", self.handle_login_form),
                web.post("/login", self.handle_login),
                web.post("/logout", self.handle_logout),
                web.post("/act", self.handle_action),
                *(web.get(path, self.handle_bundle) for path in BUNDLES),
            ]
        )

    @web.middleware
    async def _check_access(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        needs_same_origin = request.method not in ("GET", "HEAD") or _is_websocket_request(request)
        if needs_same_origin and authentication.is_cross_site(request):
            raise web.HTTPForbidden(text="Another site cannot use this dashboard.")
        if user := self.authenticator.get_user(request):
            request[USER_KEY] = user
        is_allowed = (
            self.authenticator.has_action_access if request.path == "/act" else self.authenticator.has_view_access
        )
        if request.path in ("/login", *BUNDLES) or is_allowed(request, user):
            return await handler(request)
        if not self.authenticator.passwords:
            raise web.HTTPForbidden(text="Without a login, the dashboard answers only to localhost or its address.")
        if _is_websocket_request(request):  # The session has expired; reloading the page leads to the login form.
            return await self.pusher.request_reload(request)
        if "text/html" in request.headers.get("Accept", ""):
            raise web.HTTPSeeOther(build_url("login", then=request.path_qs.lstrip("/")))
        challenge = {} if request.path == "/act" else {"WWW-Authenticate": 'Basic realm="steadfuse", charset="UTF-8"'}
        raise web.HTTPUnauthorized(text="Log in first.", headers=challenge)

    async def handle_home(self, _request: web.Request) -> web.Response:
        first_asset, *other_assets = self.dashboard.assets
        raise web.HTTPFound("fleet" if other_assets else build_url("asset", name=first_asset))

    async def handle_fleet(self, request: web.Request) -> web.StreamResponse:
        return await self._serve_live_page(
            request, "fleet", lambda: fleet.render_fleet_page(self.dashboard, get_time_us())
        )

    async def handle_asset(self, request: web.Request) -> web.StreamResponse:
        if (summary := self.dashboard.assets.get(request.query.get("name", ""))) is None:
            raise web.HTTPNotFound(text="There is no such asset.")
        window_ticks = next(
            (choice for choice in asset.WINDOW_CHOICES_TICKS if str(choice) == request.query.get("ticks")),
            asset.WINDOW_CHOICES_TICKS[1],
        )
        has_action_access = self.authenticator.has_action_access(request, request.get(USER_KEY))
        view = asset.AssetView(self.dashboard, summary, window_ticks, has_action_access)
        return await self._serve_live_page(
            request, (summary.name, window_ticks, has_action_access), lambda: view.render_page(get_time_us())
        )

    async def handle_models(self, request: web.Request) -> web.StreamResponse:
        if self.dashboard.context.config.retraining is None:
            raise web.HTTPNotFound(text="The config has no [retraining].")
        view = models.ModelsView(self.dashboard, self.authenticator.has_action_access(request, request.get(USER_KEY)))
        return await self._serve_live_page(
            request, ("models", view.has_action_access), lambda: view.render_page(get_time_us())
        )

    async def handle_events(self, request: web.Request) -> web.Response:
        query = request.query
        name = query.get("asset", "")
        kind_filter = query.get("show", "")
        before = query.get("before", "")
        is_valid = before.isascii() and before.isdigit() and len(before) < 20 and int(before) <= MAX_TIME_US
        cursor = (int(before), query.get("id", "")) if is_valid else None
        await self.log_writer.flush()
        logged_events = await self.log_writer.run_query(
            lambda event_log: event_log.read_events(
                events.EVENTS_PER_PAGE, name, events.KINDS_BY_FILTER.get(kind_filter, ()), cursor
            )
        )
        return self._create_page_response(
            request, events.render_events_page(self.dashboard, logged_events, name, kind_filter)
        )

    async def handle_events_csv(self, request: web.Request) -> web.StreamResponse:
        name = request.query.get("asset")
        kinds = events.KINDS_BY_FILTER.get(request.query.get("show", ""), ())
        response = web.StreamResponse(headers=_build_download_headers("events"))
        cursor = None
        await self.log_writer.flush()
        await response.prepare(request)
        await response.write(csv_export.encode_csv_rows([csv_export.EVENT_COLUMNS]))
        while logged_events := await self.log_writer.run_query(
            lambda event_log: event_log.read_events(EXPORT_BATCH_SIZE, name, kinds, cursor)  # noqa: B023
        ):
            await response.write(csv_export.encode_event_rows(logged_events))
            cursor = logged_events[-1].sort_key
        return response

    async def handle_alarm(self, request: web.Request) -> web.Response:
        return self._create_page_response(
            request, events.render_alarm_page(self.dashboard, *await self._read_alarm(request))
        )

    async def handle_alarm_csv(self, request: web.Request) -> web.Response:
        _, event, columns = await self._read_alarm(request)
        if not columns:
            raise web.HTTPNotFound(text="No data is kept for this event.")
        return web.Response(
            body=csv_export.encode_tick_rows(columns),
            headers=_build_download_headers(f"alarm-{event.time:%Y%m%dT%H%M%SZ}"),
        )

    async def handle_metrics(self, _request: web.Request) -> web.Response:
        collector: Any = PrometheusCollector(self.dashboard, len(self.pusher.sockets), get_time_us())
        return web.Response(body=generate_latest(collector), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def handle_action(self, request: web.Request) -> web.Response:
        # A cross-site JSON request needs a CORS preflight, which this server never approves.
        if request.content_type != "application/json":
            raise web.HTTPUnsupportedMediaType(text="An action must have the content type application/json.")
        try:
            form = FORM_ADAPTER.validate_json(await request.read())
            reply = await submit_action(self.dashboard, self.mqtt_client, form, request.get(USER_KEY), get_time_us())
        except ValueError as error:
            reason = format_first_error(error) if isinstance(error, ValidationError) else error
            raise web.HTTPBadRequest(text=f"Refused: {reason}.") from error
        except SteadfuseError as error:
            raise web.HTTPServiceUnavailable(text=f"Failed: {error}.") from error
        return web.Response(text=reply)

    async def handle_login_form(self, request: web.Request) -> web.Response:
        if not self.authenticator.passwords:
            raise web.HTTPFound("./")
        return self._create_page_response(request, page_layout.render_login_page(is_refused=False))

    async def handle_login(self, request: web.Request) -> web.Response:
        form = await request.post()
        name = str(form.get("user", ""))
        if not self.authenticator.verify_password(request, name, str(form.get("password", ""))):
            return self._create_page_response(request, page_layout.render_login_page(is_refused=True), status=403)
        next_page = request.query.get("then", "")
        is_page = (
            next_page.partition("?")[0] in ("fleet", "asset", "events", "alarm", "models")
            and next_page.isascii()
            and next_page.isprintable()
        )
        response = web.Response(status=303, headers={"Location": next_page if is_page else "./"})
        lifetime_s = authentication.SESSION_LIFETIME_S
        token = self.authenticator.create_token(name, int(time.time()) + lifetime_s)
        response.set_cookie(
            self.authenticator.cookie_name,
            token,
            max_age=lifetime_s,
            httponly=True,
            samesite="Lax",
            secure=request.secure,
        )
        return response

    async def handle_logout(self, _request: web.Request) -> web.Response:
        response = web.Response(status=303, headers={"Location": "./"})
        response.del_cookie(self.authenticator.cookie_name)
        return response

    async def handle_bundle(self, request: web.Request) -> web.Response:
        return web.Response(body=self._bundles[request.path], content_type=BUNDLES[request.path][0], charset="utf-8")

    async def _read_alarm(self, request: web.Request) -> tuple[str, Event, ResultColumns]:
        name = request.query.get("asset", "")
        event_id = request.query.get("id", "")
        await self.log_writer.flush()
        if (event := await self.log_writer.run_query(lambda event_log: event_log.find_event(name, event_id))) is None:
            raise web.HTTPNotFound(text="There is no such event.")
        return name, event, await self.log_writer.read_alarm_ticks(name, event)

    async def _serve_live_page(
        self, request: web.Request, page_key: object, render_content: Callable[[], PageContent]
    ) -> web.StreamResponse:
        """Serve the page or, to a WebSocket request, its updates. Both have the same URL."""
        if _is_websocket_request(request):
            return await self.pusher.serve_updates(request, self.page_version, page_key, render_content)
        return self._create_page_response(request, render_content(), self.page_version)

    def _create_page_response(
        self, request: web.Request, content: PageContent, page_version: str | None = None, status: int = 200
    ) -> web.Response:
        has_login = bool(self.authenticator.passwords)
        has_retraining = bool(self.dashboard.context.config.retraining)
        text = page_layout.render_document(content, page_version, request.get(USER_KEY), has_login, has_retraining)
        return web.Response(text=text, content_type="text/html", status=status)


def _is_websocket_request(request: web.Request) -> bool:
    return "Upgrade" in request.headers and request.headers["Upgrade"].strip().lower() == "websocket"


def _build_download_headers(name: str) -> dict[str, str]:
    return {"Content-Type": "text/csv; charset=utf-8", "Content-Disposition": f'attachment; filename="{name}.csv"'}


async def _add_security_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(SECURITY_HEADERS)
