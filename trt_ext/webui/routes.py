"""The routes under /tensorrt/v1/, for the tab and for other programs."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.encoders import jsonable_encoder
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.types import Message

from ..errors import MigrationError, ModelError, ProfileError, SettingError, TrtExtError, UnavailableError
from . import access, catalogue, inputs, schemas, units
from .refusals import Refusal, Refused
from .service import Service

_BODY_LIMIT = 2**20
_ERRORS = (400, 401, 403, 404, 409, 413, 415, 422, 500, 503)
_STATUSES: dict[type, int] = {
    MigrationError: 422,
    ModelError: 422,
    ProfileError: 422,
    SettingError: 422,
    UnavailableError: 503,
}


class _Route(APIRoute):
    """Answers our errors itself: the app's handlers are fixed before extensions may add routes."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                return await handle(_limited(request))
            except RequestValidationError as error:  # FastAPI's answer quotes the value, and fails on one like NaN
                return _unprocessable(inputs.WrongInput(list(map(inputs.from_validator, error.errors()))))
            except inputs.WrongInput as error:
                return _unprocessable(error)
            except TrtExtError as error:
                status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
                return JSONResponse({"detail": str(error)}, error.status if isinstance(error, Refused) else status)

        return answer


def _unprocessable(error: inputs.WrongInput) -> Response:
    return JSONResponse(jsonable_encoder(schemas.Error(detail=str(error), faults=error.faults)), 422)


def _limited(request: Request) -> Request:
    """FastAPI reads a body whole, and before it checks the login."""
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        size += len(message.get("body", b""))
        if size > _BODY_LIMIT:  # FastAPI would turn any other exception into a 400
            raise HTTPException(413, "The body is larger than 1 MiB. Send only the fields of this route.")
        return message

    return Request(request.scope, receive)


def mount(app: FastAPI, service: Service) -> None:
    guard = Depends(access.guard(service.host))
    router = APIRouter(prefix="/tensorrt/v1", tags=["TensorRT"], dependencies=[guard], route_class=_Route)
    for add in (_add_status, _add_engines, _add_builds, _add_tasks, _add_migration):
        add(router, service)
    app.include_router(router, responses={status: {"model": schemas.Error} for status in _ERRORS})


def _add_status(router: APIRouter, service: Service) -> None:
    @router.get("/status")
    def get_status() -> schemas.Status:
        return service.status()

    @router.post("/step-caching")
    def set_step_caching(choice: schemas.StepCachingChoice) -> schemas.StepCachingChoice:
        return service.set_step_caching(choice)

    @router.post("/fp8")
    def set_fp8(choice: schemas.Fp8Choice) -> schemas.Fp8Choice:
        return service.set_fp8(choice)

    @router.get("/diagnosis")
    def get_diagnosis() -> schemas.DiagnosisInfo:
        return service.diagnosis()

    @router.post("/diagnosis")
    def diagnose_again() -> schemas.DiagnosisInfo:
        return service.diagnosis(again=True)


def _add_engines(router: APIRouter, service: Service) -> None:
    @router.get("/checkpoints")
    def list_checkpoints() -> list[schemas.CheckpointName]:
        return [schemas.CheckpointName(id=found.id, name=found.name) for found in catalogue.listed(service.host)]

    @router.get("/checkpoints/{checkpoint_id}")
    def get_checkpoint(checkpoint_id: str) -> schemas.CheckpointInfo:
        return service.library().describe(catalogue.find(service.host, checkpoint_id))

    @router.get("/engines")
    def list_engines() -> schemas.Engines:
        return service.library().engines()

    @router.delete("/engines/stale")
    def delete_stale_engines() -> schemas.Removed:
        return schemas.Removed(removed=service.library().remove_all(lambda entry: entry.toolchain.staleness()))

    @router.delete("/engines/outdated")
    def delete_outdated_engines() -> schemas.Removed:
        return schemas.Removed(removed=service.library().remove_all(lambda entry: not entry.is_current))

    @router.post("/engines/outdated/rebuild", status_code=202)
    def rebuild_outdated_engines(request: schemas.OutdatedRequest) -> schemas.Rebuilds:
        return service.rebuild_outdated(request.engines)

    @router.delete("/engines/{engine_id}")
    def delete_engine(engine_id: str) -> schemas.Removed:
        service.library().remove(engine_id)
        return schemas.Removed(removed=[engine_id])

    @router.post("/engines/{engine_id}/rebuild", status_code=202)
    def rebuild_engine(engine_id: str, request: schemas.CheckpointRequest) -> schemas.BuildInfo:
        return service.library().rebuild(engine_id, catalogue.find(service.host, request.checkpoint))


def _add_builds(router: APIRouter, service: Service) -> None:
    @router.get("/builds")
    def list_builds() -> schemas.Builds:
        return service.library().builds()

    @router.post("/builds", status_code=202)
    def start_build(request: schemas.BuildRequest) -> schemas.BuildInfo:
        profile = units.to_profile(request.ranges) if request.ranges else None
        library, checkpoint = service.library(), catalogue.find(service.host, request.checkpoint)
        return library.build(checkpoint, profile, request.baked, fp8=request.fp8)

    @router.post("/builds/missed", status_code=202)
    def build_for_missed_size() -> schemas.BuildInfo:
        return service.cover_missed()

    @router.post("/builds/pause")
    def pause_builds(request: schemas.PauseRequest) -> schemas.Builds:
        service.library().queue.pause(request.paused)
        return service.library().builds()

    @router.post("/builds/{build_id}/cancel")
    def cancel_build(build_id: int) -> schemas.Builds:
        if not service.library().queue.cancel(build_id):
            raise Refused(Refusal.NO_BUILD)
        return service.library().builds()

    @router.delete("/builds/{build_id}")
    def dismiss_failed_build(build_id: int) -> schemas.Builds:
        if not service.library().queue.dismiss(build_id):
            raise Refused(Refusal.NO_FAILED_BUILD)
        return service.library().builds()


def _add_tasks(router: APIRouter, service: Service) -> None:
    @router.post("/tasks/repair", status_code=202)
    def start_repair() -> schemas.TaskInfo:
        return service.repair()

    @router.post("/tasks/export", status_code=202)
    def start_export(request: schemas.CheckpointRequest) -> schemas.TaskInfo:
        return service.export(request.checkpoint)

    @router.post("/tasks/measure", status_code=202)
    def start_measuring(request: schemas.MeasureRequest) -> schemas.TaskInfo:
        return service.measure(request)

    @router.post("/tasks/{kind}/cancel")
    def cancel_task(kind: schemas.TaskKind) -> schemas.TaskInfo:
        return service.tasks.cancel(kind)

    @router.get("/measurement")
    def get_measurement() -> schemas.Measurement:
        return service.measurement()


def _add_migration(router: APIRouter, service: Service) -> None:
    @router.get("/migration")
    def get_migration() -> schemas.MigrationInfo:
        return service.migration().info()

    @router.post("/migration/builds", status_code=202)
    def build_replacements() -> schemas.Builds:
        service.migration().build()
        return service.library().builds()

    @router.delete("/migration/files")
    def delete_old_files() -> schemas.Removed:
        return schemas.Removed(removed=service.migration().delete())
