"""The manual is short, its links lead somewhere, and it names what the product has."""

import inspect
import re
import shlex

import pytest

import shardscope
from shardscope.alerts import rules
from shardscope.cli import make_parser
from support.manual import PAGES, ROOT, USER_PAGES, blocks_of

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links_of(page):
    """Each link within the repository, as its file and its anchor."""
    for target in re.findall(r"\]\(([^)]+)\)", prose_of(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in links_of(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors_of(path), f"{path.name}#{anchor}"


def test_each_page_is_in_a_table_of_contents():
    contents = [ROOT / "README.md", ROOT / "docs/internals/README.md"]
    listed = {path for page in contents for path, _ in links_of(page)}
    assert not set(PAGES) - listed


def test_the_pages_that_code_refers_to_exist():
    for folder in ("monitor", "hooks", "tests", "examples", "benchmarks"):
        for source in (ROOT / folder).rglob("*.py"):
            for path in re.findall(r"docs/[\w/-]+\.md", source.read_text()):
                assert (ROOT / path).exists(), f"{source} refers to {path}"


def test_the_user_pages_are_few_and_short():
    assert len(USER_PAGES) <= 12
    assert sum(len(page.read_text().split()) for page in USER_PAGES) <= 15_000


def test_the_commands_take_the_options_that_are_shown():
    commands = []
    for page in PAGES:
        shown = "\n".join(blocks_of(page, "sh|console"))
        commands += re.findall(r"(?m)^(?:\$ )?shardscope (.*)", shown)
    assert commands
    for command in commands:
        make_parser().parse_args(shlex.split(command, comments=True))


def test_the_api_page_has_every_option_with_its_default():
    page = (ROOT / "docs/api.md").read_text()
    for name, parameter in inspect.signature(shardscope.watch).parameters.items():
        has_short_default = isinstance(parameter.default, int | None)
        assert (f"`{name}={parameter.default}`" if has_short_default else f"`{name}`") in page


@pytest.mark.parametrize("rule", rules.BUILT_IN)
def test_the_alerts_page_has_every_rule_and_threshold(rule):
    page = (ROOT / "docs/alerts.md").read_text()
    lines = [line for line in page.splitlines() if line.startswith(f"| `{rule}` |")]
    assert lines
    for threshold in set(rules.thresholds_of(rule)) - {rules.EXCLUDE}:
        assert f"`{threshold}`" in "".join(lines)


def test_the_changelog_begins_with_this_release():
    [latest, *_] = re.findall(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text())
    assert latest in (shardscope.__version__, "Unreleased")
