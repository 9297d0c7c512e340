"""An order from payment to shipping. Each effect is a line in ledger.txt."""

import os
from pathlib import Path

from pydantic import BaseModel

import covey


class Signature(BaseModel):
    by: str


def record(line: str) -> None:
    with Path("ledger.txt").open("a") as ledger:
        print(line, file=ledger)


def book_payment(number: int) -> str:
    record(f"booked payment-{number}")
    return f"payment-{number}"


def refund(payment: str) -> None:
    record(f"refunded {payment}")


def reserve(item: str) -> str:
    record(f"reserved {item}")
    return item


def release(item: str) -> None:
    record(f"released {item}")


def mail_contract(number: int) -> None:
    record(f"mailed contract-{number}")


def ship(item: str) -> None:
    if item == "piano":
        raise covey.NothingDone("the carrier takes no pianos")
    record(f"shipped {item}")


@covey.agent(on_failure="undo")
async def order(task, ctx):
    """Ships a paid order, once it is signed and the cooling-off period is over."""
    number, item = task.input["order"], task.input["item"]
    await ctx.step("book", book_payment, number, undo=refund)
    await ctx.step("reserve", reserve, item, undo=release)
    await ctx.step("mail", mail_contract, number)

    signature = await ctx.wait_for("signed", timeout="14d", schema=Signature)
    await ctx.sleep(os.environ.get("COOLING_OFF", "2d"))

    await ctx.step("ship", ship, item)
    return f"Shipped the {item}, signed for by {signature.by}."
