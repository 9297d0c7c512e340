"""The service. Run it with `uvicorn app:create_app --factory`."""

from pathlib import Path

from fastapi import FastAPI
from shop import Shop

import covey
from covey.server import Server

HERE = Path(__file__).parent


def create_app() -> FastAPI:
    server = Server(covey.Runtime.load(HERE), deps=Shop(HERE / "shop.db"))
    # At start-up, the lifespan takes up what the last process left half done.
    app = FastAPI(title="Support", lifespan=server.lifespan)
    app.mount("/support", server)
    return app
