"""Who may call the routes. The hosts check nothing on an extension's routes."""

import base64
import secrets
from collections.abc import Callable
from contextlib import suppress

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials
from fastapi.security.http import HTTPBase

from .host import Host
from .refusals import Refusal, Refused

# The tab carries it, so whoever may see the page may call the routes: Gradio gives out no tab before its login.
PAGE_KEY = secrets.token_urlsafe(24)
_PAGE_HEADER = "X-TensorRT-Page"
# FastAPI's own HTTPBasic answers 401 to any login outside ASCII, even where none is needed.
_BASIC = Depends(HTTPBase(scheme="basic", scheme_name="HTTPBasic", auto_error=False))


def guard(host: Host) -> Callable[..., None]:
    logins = [f"{user}:{password}" for user, password in host.logins()]

    def check(request: Request, given: HTTPAuthorizationCredentials | None = _BASIC) -> None:
        key = request.headers.get(_PAGE_HEADER)
        logged_in = given and any(_same(_decoded(given), login) for login in logins)
        if logins and not (logged_in or _same(key or "", PAGE_KEY)):
            raise HTTPException(
                401,
                "Give a user name and password of --api-auth or --gradio-auth, by HTTP Basic authentication.",
                {"WWW-Authenticate": "Basic"} if key is None else None,  # it would make the page's browser prompt
            )
        # Another site's form can send a POST, but not with this type.
        kind = request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and kind != "application/json":
            raise Refused(Refusal.NOT_JSON)

    return check


def _decoded(given: HTTPAuthorizationCredentials) -> str:
    """Browsers, curl and httpx send UTF-8, and requests sends Latin-1."""
    with suppress(ValueError):
        login = base64.b64decode(given.credentials if given.scheme.lower() == "basic" else "")
        with suppress(UnicodeDecodeError):
            return login.decode()
        return login.decode("latin-1")
    return ""


def _same(given: str, wanted: str) -> bool:
    return secrets.compare_digest(given.encode(), wanted.encode(errors="surrogatepass"))
