"""Twenty agents with one durability mistake each, and a corrected twin of each.

A model wrote these from docs/durability.md, before it had read the crash test's source. The comment
`# finding: KIND` marks the line that a report should name. `ctx.deps` is a `World`.
"""

import asyncio
import csv
import itertools
import random
import shutil
import subprocess
import threading
import time
import urllib.request
import uuid
from datetime import date, timedelta

import aiohttp

CORPUS = {}


def twin_of(mistake):
    def register(twin):
        CORPUS[mistake.__name__] = (mistake, twin)
        return twin

    return register


def post(url, text):
    with urllib.request.urlopen(url, text.encode()) as response:
        return response.status


async def post_async(url, text):
    async with aiohttp.ClientSession() as session, session.post(url, data=text) as response:
        return response.status


# Effects outside a step.


async def appends_to_a_file(task, ctx):
    with (ctx.deps.folder / "refunds.txt").open("a") as file:  # finding: write
        file.write("refund of order 7\n")
    await ctx.approve("Tell the customer?")
    await ctx.step("tell", ctx.deps.send, "refunded")


@twin_of(appends_to_a_file)
async def appends_in_a_step(task, ctx):
    def book():
        with (ctx.deps.folder / "refunds.txt").open("a") as file:
            file.write("refund of order 7\n")

    await ctx.step("book", book)
    await ctx.approve("Tell the customer?")
    await ctx.step("tell", ctx.deps.send, "refunded")


async def writes_to_an_open_file(task, ctx):
    draft = await ctx.call("writer", "Draft a reply to ticket 7.")
    print(draft.result, file=ctx.deps.outbox, flush=True)  # finding: write
    await ctx.wait_for("delivered")


@twin_of(writes_to_an_open_file)
async def writes_to_the_open_file_in_a_step(task, ctx):
    draft = await ctx.call("writer", "Draft a reply to ticket 7.")
    await ctx.step("queue", lambda text: print(text, file=ctx.deps.outbox), draft.result)
    await ctx.wait_for("delivered")


async def adds_csv_rows(task, ctx):
    rows = csv.writer(ctx.deps.outbox)
    for ticket in ("T1", "T2"):
        summary = await ctx.call("writer", f"Summarise {ticket}.")
        rows.writerow([ticket, summary.result])  # finding: write


@twin_of(adds_csv_rows)
async def adds_csv_rows_in_steps(task, ctx):
    rows = csv.writer(ctx.deps.outbox)
    for ticket in ("T1", "T2"):
        summary = await ctx.call("writer", f"Summarise {ticket}.")
        await ctx.step(f"row-{ticket}", rows.writerow, [ticket, summary.result])


async def inserts_a_row(task, ctx):
    with ctx.deps.database as database:
        database.execute("insert into orders values (?)", ["kettle"])  # finding: write
    await ctx.sleep("2d")
    await ctx.step("remind", ctx.deps.send, "Your kettle is on its way.")


@twin_of(inserts_a_row)
async def inserts_in_a_step(task, ctx):
    def insert(item):
        with ctx.deps.database as database:
            database.execute("insert into orders values (?)", [item])

    await ctx.step("insert", insert, "kettle")
    await ctx.sleep("2d")
    await ctx.step("remind", ctx.deps.send, "Your kettle is on its way.")


async def posts_to_a_webhook(task, ctx):
    request = urllib.request.Request(ctx.deps.url, b"A refund needs approval.")
    urllib.request.urlopen(request).close()  # finding: write
    await ctx.approve("Refund order 7?")
    await ctx.step("refund", ctx.deps.send, "refund 7")


@twin_of(posts_to_a_webhook)
async def posts_in_a_step(task, ctx):
    await ctx.step("notify", lambda: post(ctx.deps.url, "A refund needs approval."))
    await ctx.approve("Refund order 7?")
    await ctx.step("refund", ctx.deps.send, "refund 7")


async def sends_on_an_open_socket(task, ctx):
    label = await ctx.call("writer", "Write the parcel's label.")
    ctx.deps.printer.sendall(label.result.encode())  # finding: write
    await ctx.wait_for("delivered")


@twin_of(sends_on_an_open_socket)
async def sends_in_a_step(task, ctx):
    label = await ctx.call("writer", "Write the parcel's label.")
    await ctx.step("print", lambda text: ctx.deps.printer.sendall(text.encode()), label.result)
    await ctx.wait_for("delivered")


async def runs_a_command(task, ctx):
    await ctx.approve("Release?")
    command = ["sh", "-c", "echo released >> releases.txt"]
    subprocess.run(command, cwd=ctx.deps.folder, check=True)  # finding: write
    await ctx.step("announce", ctx.deps.send, "released")


@twin_of(runs_a_command)
async def runs_the_command_in_a_step(task, ctx):
    await ctx.approve("Release?")
    command = ["sh", "-c", "echo released >> releases.txt"]
    await ctx.step("release", lambda: subprocess.check_call(command, cwd=ctx.deps.folder))
    await ctx.step("announce", ctx.deps.send, "released")


async def copies_in_a_thread(task, ctx):
    def back_up():
        copy = ctx.deps.folder / f"prices-{time.time_ns()}.bak"
        shutil.copy(ctx.deps.folder / "prices.txt", copy)  # finding: write

    thread = threading.Thread(target=back_up)
    thread.start()
    await ctx.call("writer", "Suggest new prices.")
    thread.join()


@twin_of(copies_in_a_thread)
async def copies_in_a_step(task, ctx):
    def back_up():
        copy = ctx.deps.folder / f"prices-{time.time_ns()}.bak"
        shutil.copy(ctx.deps.folder / "prices.txt", copy)

    await asyncio.gather(ctx.step("back-up", back_up), ctx.call("writer", "Suggest new prices."))


async def posts_in_a_background_task(task, ctx):
    async def track():
        async with aiohttp.ClientSession() as session:
            await session.post(ctx.deps.url, data="signed up")  # finding: write

    ctx.deps.background.append(asyncio.create_task(track()))
    return (await ctx.call("writer", "Welcome the new user.")).result


@twin_of(posts_in_a_background_task)
async def posts_beside_the_call(task, ctx):
    async def track():
        await post_async(ctx.deps.url, "signed up")

    _, welcome = await asyncio.gather(
        ctx.step("track", track), ctx.call("writer", "Welcome the new user.")
    )
    return welcome.result


# Values that differ on a resume.


async def stamps_the_time(task, ctx):
    receipt = {"order": 7, "at": int(time.time())}
    await ctx.step("receipt", ctx.deps.send, receipt)  # finding: changed
    await ctx.approve("Ship it?")


@twin_of(stamps_the_time)
async def takes_the_time_through_a_step(task, ctx):
    now = await ctx.step("now", time.time, read_only=True)
    await ctx.step("receipt", ctx.deps.send, {"order": 7, "at": int(now)})
    await ctx.approve("Ship it?")


async def asks_with_a_date(task, ctx):
    due = date.today() + timedelta(days=14)
    await ctx.approve(f"Send the invoice, due on {due}?", name="check")  # finding: changed
    await ctx.step("invoice", ctx.deps.send, "invoice 7")


@twin_of(asks_with_a_date)
async def takes_the_date_through_a_step(task, ctx):
    due = await ctx.step("due", lambda: date.today() + timedelta(days=14), read_only=True)
    await ctx.approve(f"Send the invoice, due on {due}?", name="check")
    await ctx.step("invoice", ctx.deps.send, "invoice 7")


async def checks_a_deadline(task, ctx):
    ends = await ctx.step("offer", lambda: time.time() + 3600, read_only=True)
    if time.time() < ends:
        await ctx.step("discount", ctx.deps.send, "charge 90")
    else:
        await ctx.step("full-price", ctx.deps.send, "charge 100")  # finding: new
    await ctx.wait_for("delivered")


@twin_of(checks_a_deadline)
async def checks_the_deadline_in_a_step(task, ctx):
    ends = await ctx.step("offer", lambda: time.time() + 3600, read_only=True)
    if await ctx.step("in-time", lambda: time.time() < ends, read_only=True):
        await ctx.step("discount", ctx.deps.send, "charge 90")
    else:
        await ctx.step("full-price", ctx.deps.send, "charge 100")
    await ctx.wait_for("delivered")


async def makes_a_uuid(task, ctx):
    payment = {"cents": 500, "idempotency_key": str(uuid.uuid4())}
    await ctx.step("pay", ctx.deps.send, payment, on_interrupt="retry")  # finding: changed
    await ctx.call("writer", "Thank the customer.")


@twin_of(makes_a_uuid)
async def uses_the_key_of_the_step(task, ctx):
    payment = {"cents": 500, "idempotency_key": f"{ctx.key}/pay"}
    await ctx.step("pay", ctx.deps.send, payment, on_interrupt="retry")
    await ctx.call("writer", "Thank the customer.")


async def samples_at_random(task, ctx):
    tickets = random.sample(range(100_000), 3)
    review = await ctx.call("writer", f"Review the tickets {tickets}.")  # finding: repeated
    await ctx.approve("Publish the review?")
    return review.result


@twin_of(samples_at_random)
async def samples_in_a_step(task, ctx):
    tickets = await ctx.step("sample", lambda: random.sample(range(100_000), 3), read_only=True)
    review = await ctx.call("writer", f"Review the tickets {tickets}.")
    await ctx.approve("Publish the review?")
    return review.result


INVOICE_NUMBERS = itertools.count(1000)


async def counts_in_a_global(task, ctx):
    number = next(INVOICE_NUMBERS)
    await ctx.step("invoice", ctx.deps.send, f"invoice {number}")  # finding: changed
    await ctx.sleep("30d")


@twin_of(counts_in_a_global)
async def counts_in_a_step(task, ctx):
    number = await ctx.step("number", lambda: next(INVOICE_NUMBERS))
    await ctx.step("invoice", ctx.deps.send, f"invoice {number}")
    await ctx.sleep("30d")


async def caches_a_step(task, ctx):
    """A cache that is warm in one process and cold in the next decides whether the step is made."""
    rates = ctx.deps.cache
    if "EUR" not in rates:
        rates["EUR"] = await ctx.step("rate", ctx.deps.rate, read_only=True)  # finding: skipped
    await ctx.step("charge", ctx.deps.send, round(100 * rates["EUR"]))
    await ctx.approve("Ship it?")


@twin_of(caches_a_step)
async def caches_inside_the_step(task, ctx):
    def rate():
        if "EUR" not in ctx.deps.cache:
            ctx.deps.cache["EUR"] = ctx.deps.rate()
        return ctx.deps.cache["EUR"]

    today = await ctx.step("rate", rate, read_only=True)
    await ctx.step("charge", ctx.deps.send, round(100 * today))
    await ctx.approve("Ship it?")


async def sets_a_closure_in_a_step(task, ctx):
    booking = {}

    def reserve():
        booking["seat"] = "14C"

    await ctx.step("reserve", reserve)
    await ctx.step("confirm", ctx.deps.send, f"seat {booking.get('seat')}")  # finding: changed


@twin_of(sets_a_closure_in_a_step)
async def returns_from_the_step(task, ctx):
    seat = await ctx.step("reserve", lambda: "14C")
    await ctx.step("confirm", ctx.deps.send, f"seat {seat}")


async def lists_what_its_steps_move(task, ctx):
    inbox = ctx.deps.folder / "inbox"
    names = sorted(path.name for path in inbox.iterdir())
    for name in names:
        await ctx.step(f"file-{name}", lambda name: (inbox / name).unlink(), name)
    await ctx.step("report", ctx.deps.send, f"filed {len(names)}")  # finding: changed


@twin_of(lists_what_its_steps_move)
async def lists_in_a_step(task, ctx):
    inbox = ctx.deps.folder / "inbox"
    names = await ctx.step("list", lambda: sorted(p.name for p in inbox.iterdir()), read_only=True)
    for name in names:
        await ctx.step(f"file-{name}", lambda name: (inbox / name).unlink(), name)
    await ctx.step("report", ctx.deps.send, f"filed {len(names)}")


# Order.


async def numbers_steps_by_timing(task, ctx):
    """The lookup is slow on the first run and instant on a resume, so `send` and `send#2` swap."""
    texted = asyncio.Event()

    async def mail():
        await ctx.step("address", texted.wait, read_only=True)
        await ctx.step("send", ctx.deps.send, "mail")  # finding: changed

    async def text():
        await asyncio.sleep(0.02)  # The gateway's rate limit.
        await ctx.step("send", ctx.deps.send, "text")
        texted.set()

    await asyncio.gather(mail(), text())


@twin_of(numbers_steps_by_timing)
async def names_each_step(task, ctx):
    texted = asyncio.Event()

    async def mail():
        await ctx.step("address", texted.wait, read_only=True)
        await ctx.step("send-mail", ctx.deps.send, "mail")

    async def text():
        await asyncio.sleep(0.02)
        await ctx.step("send-text", ctx.deps.send, "text")
        texted.set()

    await asyncio.gather(mail(), text())


async def loops_over_a_set(task, ctx):
    """The order of a set of strings differs from one process to the next."""
    for address in {f"user{n}@example.com" for n in range(12)}:
        await ctx.step("invite", ctx.deps.send, address)  # finding: changed


@twin_of(loops_over_a_set)
async def sorts_the_set(task, ctx):
    for address in sorted({f"user{n}@example.com" for n in range(12)}):
        await ctx.step("invite", ctx.deps.send, address)
