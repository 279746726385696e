"""Serves the review page on loopback. Requests identify events by key, never by file path."""

from __future__ import annotations

import json
import logging
import socket
from dataclasses import asdict
from typing import Any

from flask import Flask, Response, abort, jsonify, request
from werkzeug.serving import BaseWSGIServer, make_server

from neophobe.errors import NeophobeError
from neophobe.results.evidence import get_member_name, read_card
from neophobe.results.pages import load_templates
from neophobe.review.decisions import HARMLESS, REAL, LessonRegion
from neophobe.review.events import ReviewEvent
from neophobe.review.lessons import Proposal
from neophobe.review.reviewer import Reviewer
from neophobe.training.teaching import describe_lesson

HOST = "127.0.0.1"
MAX_NAME_LENGTH = 100
MAX_THUMBNAIL_BYTES = 12_000
VERDICTS = (HARMLESS, REAL, None)
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_server(reviewer: Reviewer, port: int) -> BaseWSGIServer:
    """Return a server bound to `port`, or to any free port if it is 0."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        # Werkzeug exits the process if it cannot bind, so the socket is bound here.
        with socket.create_server((HOST, port)) as listener:
            port = listener.getsockname()[1]
            return make_server(HOST, port, create_app(reviewer), threaded=True, fd=listener.fileno())
    except OSError as error:
        raise NeophobeError(f"Cannot listen on port {port}: {error.strerror}. Try another --port.") from error


def create_app(reviewer: Reviewer) -> Flask:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 10_000_000
    app.before_request(_require_same_origin)

    def require_event(key: object) -> ReviewEvent:
        if event := reviewer.get_event(str(key)):
            return event
        raise NeophobeError("A new check has replaced that event, so nothing was saved.")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        return response

    @app.errorhandler(NeophobeError)
    @app.errorhandler(OSError)
    def report_error(error: Exception) -> Response:
        return jsonify(error=str(error))  # status 200: the request is valid, and the page shows the message

    @app.get("/")
    def get_page() -> Response:
        return app.send_static_file("review.html")

    @app.get("/<any('style.css', 'cursor.js'):name>")
    def get_shared_asset(name: str) -> Response:
        mimetype = "text/css" if name.endswith(".css") else "text/javascript"
        return Response(load_templates().get_template(name).render(), mimetype=mimetype)

    @app.get("/groups")
    def get_groups() -> Response:
        state = reviewer.get_state()  # first, so that a concurrent check makes the page reload the groups
        return jsonify(
            groups=[list(map(_serialize_event, group)) for group in reviewer.get_groups()], **state
        )

    @app.get("/state")
    def get_state() -> Response:
        return jsonify(reviewer.get_state())

    @app.get("/events/<key>")
    def get_card(key: str) -> Response:
        event = require_event(key)
        with event.result.open_evidence() as archive:
            card = read_card(archive, event.stored) if archive else None
            clip = json.loads(archive.read(get_member_name(event.stored, "clip"))) if archive else []
        macros: Any = load_templates().get_template("card.html").module
        html = macros.render_card(event.stored, card, "event", event.index + 1)
        return jsonify(html=html, clip=clip, hasEvidence=card is not None)

    @app.get("/events/<key>/thumbnail")
    def get_thumbnail(key: str) -> Response:
        event = require_event(key)
        with event.result.open_evidence() as archive:
            card = read_card(archive, event.stored, MAX_THUMBNAIL_BYTES) if archive else {}
        if card.get("images"):
            return jsonify(url=card["images"][0]["url"])
        return jsonify(
            sparkline=next(({"line": p["line"], "band": p["band"]} for p in card.get("plots", ())), None)
        )

    @app.post("/verdict")
    def set_verdict() -> Response:
        keys, verdict, name = (_get_body().get(field) for field in ("keys", "verdict", "name"))
        regions = _get_body().get("regions", {})
        is_valid_name = name is None or (isinstance(name, str) and len(name) <= MAX_NAME_LENGTH)
        if not (
            isinstance(keys, list) and isinstance(regions, dict) and is_valid_name and verdict in VERDICTS
        ):
            abort(400)
        regions = {require_event(key): _parse_region(fields) for key, fields in regions.items()}
        unchanged_count = reviewer.set_verdict(list(map(require_event, keys)), verdict, name, regions)
        return jsonify(unchangedCount=unchanged_count, **reviewer.get_state())

    @app.post("/region")
    def set_region() -> Response:
        event, fields = require_event(_get_body().get("key")), _get_body().get("region")
        reviewer.set_region(event, None if fields is None else _parse_region(fields))
        return jsonify(reviewer.get_state())

    @app.post("/undo")
    def undo_edit() -> Response:
        return jsonify(key=reviewer.undo_edit(str(_get_body().get("token"))), **reviewer.get_state())

    @app.post("/proposal")
    def propose_lessons() -> Response:
        skipped_keys = _get_body().get("skippedKeys", [])
        proposal = reviewer.propose_lessons(skipped_keys if isinstance(skipped_keys, list) else abort(400))
        return jsonify(proposal=_serialize_proposal(proposal), **reviewer.get_state())

    @app.get("/progress")
    def get_progress() -> Response:
        return jsonify(progress=reviewer.progress)

    @app.post("/proposal/save")
    def save_proposal() -> Response:
        count = reviewer.save_proposal(str(_get_body().get("token")), _get_body().get("confirmed") is True)
        return jsonify(lessonCount=count, **reviewer.get_state())

    @app.post("/lessons/remove")
    def remove_lesson() -> Response:
        reviewer.remove_lesson(str(_get_body().get("id")))
        return jsonify(reviewer.get_state())

    @app.get("/labels.csv")
    def get_labels() -> Response:
        headers = {"Content-Disposition": "attachment; filename=labels.csv"}
        return Response(reviewer.serialize_labels(), mimetype="text/csv", headers=headers)

    return app


def _require_same_origin() -> None:
    # The host check prevents DNS rebinding. The port may differ, through an SSH tunnel.
    if request.host.partition(":")[0] not in (HOST, "localhost"):
        abort(403)
    origin = request.host_url.rstrip("/")
    is_cross_site = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
    if is_cross_site or request.headers.get("Origin", origin) != origin:
        abort(403)
    # Cross-origin JSON needs a CORS preflight, which is never granted.
    if request.method == "POST" and not request.is_json:
        abort(403)


def _get_body() -> dict[str, Any]:
    body = request.get_json()
    return body if isinstance(body, dict) else abort(400)


def _parse_region(fields: Any) -> LessonRegion:
    try:
        box, at = fields.get("box"), fields.get("at")
        box = None if box is None else [float(edge) for edge in box]
        return LessonRegion(
            float(fields["start"]), float(fields["end"]), box, None if at is None else float(at)
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        abort(400)


def _serialize_event(event: ReviewEvent) -> dict[str, Any]:
    fields = ("detector", "stream", "start", "end", "peak", "score", "explanation")
    return {
        "key": event.key,
        "recording": event.result.directory.name,
        "region": asdict(event.default_region),
        "hasRegion": event.role is not None and not event.role.scores_episodes,
        "acceptsBox": event.accepts_box,
        **{name: getattr(event.stored, name) for name in fields},
    }


def _serialize_proposal(proposal: Proposal) -> dict[str, Any]:
    return {
        "token": proposal.token,
        "lessons": [
            {
                "key": event.key,
                "text": describe_lesson(proposal.model, lesson),
                "harmful": event in proposal.harmful,
            }
            for event, lesson in proposal.lessons.items()
        ],
        "changes": [{"text": str(change), "harmful": change.silences_real} for change in proposal.changes],
        "warnings": proposal.warnings,
    }
