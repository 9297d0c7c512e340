"""Stands in for the shop's login: `python login.py u1` prints a token for that customer."""

import os
import sys
import time

import jwt


def token_for(user: str) -> str:
    claims = {"sub": user, "aud": "support", "exp": time.time() + 3600}
    return jwt.encode(claims, os.environ["JWT_SECRET"], "HS256")


if __name__ == "__main__":
    print(token_for(sys.argv[1]))
