"""Rules on `shell`, as a run meets them. Nothing is approved, so no command here ever runs."""

import random
import shlex
import subprocess

import pytest

import covey
from covey.guard.commands import plain_commands
from covey.guard.possible_commands import restricted_command
from covey.guard.sandbox.settings import GAPS


@pytest.fixture
def verdict(runtime):
    async def judge(command, **rules):
        # The rate limit comes after the policy, and stops whatever that lets through.
        stop = [{"tool": "shell", "calls": 1, "seconds": 3600, "then": "refuse"}]
        sandbox = {"backend": "none", "accept": [*GAPS]}
        opener = runtime(policy={"allow": ["shell"], "rate_limits": stop, "sandbox": sandbox})
        await opener.call_tool("shell", {"command": "true"})
        made = runtime(policy=rules | {"rate_limits": stop, "sandbox": sandbox})
        outcome = await made.call_tool("shell", {"command": command})
        notes = [
            e.data for e in await made.events(outcome.run) if isinstance(e, covey.events.Noted)
        ]
        return notes[0]["verdict"], notes[0]["rule"]

    return judge


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "npm",
        "npm test",
        "  npm   run 'a b' \"c; d\" e\\;f",
        "npm test -- src/*.js",
        "npm test 2>&1",
        "npm test >/dev/null 2>&1",
        "npm ci && npm test || npm run why; npm ls | npm x\nnpm y",
        "n'p'm test",
        "npm run '$(x)' '`x`'",
    ],
)
async def test_a_rule_allows_the_command_that_it_names(verdict, command):
    assert await verdict(command, allow=["shell(npm *)"]) == ("allow", "shell(npm *)")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "npm test; rm x",
        "npm $(rm x)",
        'npm "$(rm x)"',
        "npm `rm x`",
        'npm "`rm x`"',
        "npm test && rm x",
        "npm test || rm x",
        "npm test | sh",
        "npm test |& sh",
        "npm test & rm x",
        "npm test\nrm x",
        "npm test > x",
        "npm test >&2x",
        "npm test >/dev/null/../../x",
        "npm test < x",
        "npm <(rm x)",
        "npm ${x:=y}",
        "npm $'\\x41'",
        "npm # '\nrm x # '",
        "npm '\\'; rm x; '\\'",
        "npm \\\\; rm x",
        "NODE_OPTIONS=x npm test",
        "npmx test",
        "./npm test",
        "NPM test",
        "np? test",
        "(npm test)",
        "npm() { rm x; }; npm",
        "npm 'unclosed",
        "npm\rtest",
        ";",
    ],
)
async def test_a_rule_allows_nothing_that_rides_along(verdict, command):
    assert await verdict(command, allow=["shell(npm *)"]) == ("ask", "default")


@pytest.mark.slow
async def test_each_part_may_have_a_rule_of_its_own(verdict):
    rules = ["shell(git diff:*)", "shell(git status)", "shell(cat docs/*.md)"]

    assert await verdict("git diff x | cat docs/a.md", allow=rules) == (
        "allow",
        "shell(git diff:*), shell(cat docs/*.md)",
    )
    for more in ("git status --short", "git push", "cat docs/a.md b", "cat docs/{a,b}.md"):
        assert await verdict(more, allow=rules) == ("ask", "default")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "git push",
        "git push origin main",
        "git -C . push",
        "/usr/bin/git push",
        "g''it pu\\sh",
        "GIT push",
        "ls; git push",
        "ls & git push",
        "echo $(git push)",
        'echo "`git push`"',
        "A=1 git push",
        ">out git push",
        "2> out git push",
        "env -i git push",
        "echo . | xargs git push",
        "bash -c 'ls;git push'",
        "if true; then git push; fi",
        "(git push)",
        "{ git push; }",
        "time git push",
        "$tool push",
        "$(echo git) push",
        "git $verb",
        "/usr/bin/gi? push",
        "{git,push}",
        "git \\\npush",
        "bash <<'EOF'\ngit push\nEOF",
        "cat <<'EOF' | sh\ngit push\nEOF",
        "source <(cat <<'EOF'\ngit push\nEOF\n)",
        "python3 - <<'EOF'\nos.system('git push')\nEOF",
        "cat > a <<EOF\n'$(git push)'\nEOF",
        "cat > a <<'EOF'\nit's\nEOF\ngit push",
        "((1 << E))\ngit push\nE",
        "sh <<< 'git push'",
        "{ sh; } <<E\ngit push\nE",
        "cat <<E | (cd a; sh)\ngit push\nE",
        "sh -c \"$(cat <<'EOF'\ngit push\nEOF\n)\"",
        "python3 -c \"$(cat <<'EOF'\nos.system('git push')\nEOF\n)\"",
        "git \"$(cat <<'EOF'\npush\nEOF\n)\"",
        "sh -c 'A=1 git push'",
        "case a in b) ;; *) git push;; esac",
        "echo ${a:-$(git push)}",
        "a=(b $(git push))",
        "timeout -s KILL 5 nice -n 1 git push",
        "flock file git push",
        "uv run --with x git push",
        "find . -exec ls {} + -exec git push ;",
        "eval 'git push'",
        "ls # it's\ngit push # it's",
        "$(pwd)/run.sh",
    ],
)
async def test_a_deny_finds_its_command_wherever_it_may_run(verdict, command):
    rules = {"allow": ["shell"], "deny": ["shell(git push *)"]}
    assert await verdict(command, **rules) == ("deny", "shell(git push *)")


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "git pull",
        "echo git push",
        "git commit -m 'push it; git push'",
        "ls $HOME > push",
        "[ -f x ]",
        "git commit -m \"$(cat <<'EOF'\nFix the user's bug\n\n* one\nEOF\n)\" > log",
        "cat > a.md <<'EOF'\n* item `x`\ngit push\n$(git push)\nEOF\npython3 a.py",
        "cat > a.md <<-EOF\n\t* $HOME\n\tEOF",
        "python3 - <<'EOF'\nprint(*a)\nEOF",
        'jq . <<< "$x"',
        "case $1 in (a|b*) ls;; *) ls;; esac",
        'timeout 60 ls "$PWD"',
        'env FOO=1 ls "$PWD"',
        "time ls $HOME",
        'uv run pytest "$f"',
        'bash run.sh "$(pwd)" $1',
        'find "$PWD" -name push',
        'echo "a; $b" $(date) $HOME $((1 * 2)) # ; git push',
        "files=(*.txt); [[ -z $a || $b == c ]]",
    ],
)
async def test_a_deny_leaves_other_commands_alone(verdict, command):
    assert await verdict(command, allow=["shell"], deny=["shell(git push *)"]) == ("allow", "shell")


@pytest.mark.parametrize("rule", ["shell(npm test; ls)", "shell(npm $x)", "shell('a)"])
def test_a_pattern_that_is_not_one_command_is_a_mistake(rule):
    with pytest.raises(covey.ConfigError, match="one command's words"):
        covey.Runtime(policy={"allow": [rule]})


@pytest.mark.parametrize("rule", ["shell(rm -rf *)", "Bash(rm -rf *)"])
async def test_a_command_that_cannot_be_judged_is_told_why(runtime, rule):
    made = runtime(policy={"deny": [rule]})
    unclear = await made.call_tool("shell", {"command": 'ls; rm "$f"'})
    plain = await made.call_tool("shell", {"command": 'rm "$f"; rm -rf "$f"'})

    assert "cannot be checked against `rm $f`" in unclear.error.message
    assert "Write out" in unclear.error.message
    assert plain.error.message.endswith(f'is denied by the policy rule "{rule}"')


def test_whatever_bash_runs_is_found(tmp_path):
    """`mark` is a function that prints, and there is no other program to be found."""
    pieces = [*"'\"\\;|\n#`(){} ", "$(", "${a:-", " <<E\n", " <<'E'\n", "\nE\n", ": ", ": ", "a="]
    pieces += ["case a in ", "a) ", ";; ", " esac", "mark ", "; mark ", "\nmark\n", "$(mark)"]
    seeded = random.Random(5)
    lines = ["".join(seeded.choices(pieces, k=seeded.randint(2, 8))) for _ in range(1500)]
    passed = [line for line in lines if "mark" in line and not restricted_command(["mark"], line)]
    script = "PATH=; exec 3>&1; mark() { printf ran >&3; }\n" + "".join(
        f"(eval {shlex.quote(line)}) </dev/null &>/dev/null; printf '\\0'\n" for line in passed
    )

    said = subprocess.run(["bash"], input=script.encode(), capture_output=True, cwd=tmp_path).stdout

    assert len(passed) > 50
    assert [line for line, out in zip(passed, said.split(b"\0")[:-1], strict=True) if out] == []


def test_what_is_read_as_plain_words_is_what_bash_runs():
    """`say` is a function that prints its arguments, and there is no other program to be found."""
    pieces = [*"ab \t'\"\\;|&\n#$`<>()=!", "say ", "; say ", "&&", " 2>&1", "é", "\r", "\\\n"]
    seeded, cases = random.Random(5), {}
    while len(cases) < 300:
        line = "say " + "".join(seeded.choices(pieces, k=seeded.randint(1, 9)))
        commands = plain_commands(line)
        if commands and all(name.text == "say" for name, *_ in commands) and "|" not in line:
            cases[line] = "".join(f"<{word.text}>" for words in commands for word in words[1:])
    script = "PATH=; say() { for a; do printf '<%s>' \"$a\"; done; }\n"
    script += "".join(f"eval {shlex.quote(line)} 2>/dev/null; printf '\\0'\n" for line in cases)

    said = subprocess.run(["bash"], input=script.encode(), capture_output=True).stdout.split(b"\0")

    ran = {line: out.decode() for line, out in zip(cases, said, strict=False)}
    # Where bash finds a syntax error it stops short, which is safe.
    assert {line: out for line, out in ran.items() if not cases[line].startswith(out)} == {}
    assert sum(out == cases[line] for line, out in ran.items()) > 250
