"""The address holds the view."""

from playwright.sync_api import expect

from support.architectures import SPIKE, STEPS
from support.browser import Tab, usually_on


def what_is_shown(tab):
    expect(tab.details.locator("h2")).to_be_visible()
    tab.settle()
    return {
        "menus": tab.find("header select, header input").evaluate_all(
            "all => all.map(n => n.value)"
        ),
        "lines": tab.lines,
        "picture": tab.find(".plot canvas").evaluate("canvas => canvas.toDataURL()"),
        "details": tab.details.inner_text(),
        "is selection in view": tab.is_in_view(".selected"),
    }


@usually_on("encoder-decoder")
def test_a_reload_and_a_link_restore_the_view(incident, new_page, name, model):
    tab, module = incident, model.path[-1]
    tab.choose(kind="activation_grad", stat="max", relative="yes", worst="yes")
    tab.toggle(*model.path[:-1])
    tab.drag(module, 10, 30)
    tab.click(module, 4)
    views = [(tab.page.url, what_is_shown(tab))]
    tab.find("#reset").click()
    tab.choose(other=f"{name}-healthy", pattern=f" {module[:-1]}[&=+%2]")
    tab.click(module, 2)
    views.append((tab.page.url, what_is_shown(tab)))
    assert views[0][1]["picture"] != views[1][1]["picture"]

    tab.page.reload()
    assert what_is_shown(tab) == views[1][1]
    for link, shown in views:
        colleague = Tab(new_page(), link.partition("#")[0])
        colleague.page.goto(link)  # Pasted over a tab that is open.
        expect(colleague.find("#run")).to_have_value(name)
        assert what_is_shown(colleague) == shown
        colleague.page.reload()
        assert what_is_shown(colleague) == shown


@usually_on("moe")
def test_back_undoes_one_thing_at_a_time(incident, model):
    tab, page = incident, incident.page
    tab.follow("spike")
    tab.choose(kind="weight")
    tab.find("#pattern").press_sequentially("fc2")
    expect(tab.labels.first).to_contain_text("fc2")

    page.go_back()
    expect(tab.find("#pattern")).to_have_value("")
    expect(tab.find("#kind")).to_have_value("weight")
    page.go_back()
    expect(tab.details.locator("h2")).to_contain_text(f"activation {model.path[-1]}")
    page.go_back()
    expect(tab.labels).to_have_text(model.top)
    page.go_forward()
    expect(tab.details).to_contain_text(f"At step {SPIKE}")


def test_the_view_outlasts_a_visit_to_another_dashboard(page, incidents_url):
    tab = Tab(page, incidents_url, run="moe")
    tab.choose(kind="weight")
    page.get_by_role("tab", name="Scalars").click()
    expect(tab.find("header")).to_be_hidden()
    page.get_by_role("tab", name="shardscope").click()
    page.wait_for_url(lambda url: "#shardscope&" in url)
    page.reload()
    expect(tab.find("#kind")).to_have_value("weight")
    expect(tab.find("#run")).to_have_value("moe")


def test_a_link_to_what_a_run_lacks_shows_what_it_has(page, incidents_url):
    view = {"kind": "update", "stat": "<b>", "first": 900, "last": 950, "step": "x", "name": "y"}
    view |= {"attempt": 7}
    tab = Tab(page, incidents_url, run="resnet", expanded="nothing", **view)
    expect(tab.notice).to_have_text(
        "resnet has no attempt 7, so the latest is shown."
        " There are no steps from 900 to 950, so all are shown."
    )
    assert tab.columns == STEPS and tab.address["kind"] == "activation"
