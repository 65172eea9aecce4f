"""A report in a real browser, read as the page shows it."""

from grpo_flow.flows.api import report

CURVES = """charts => Object.fromEntries(charts.map(chart => [chart.ariaLabel,
    Object.fromEntries(chart.data.map(trace => [trace.name, trace.x.map((x, at) => [x, trace.y[at]])]))]))"""


class Report:
    def __init__(self, page, runs, folder, **options):
        self.page, self.path = page, report(runs, folder / "report.html", **options)
        page.goto("about:blank")
        page.requested.clear()
        page.problems.clear()
        page.goto(self.path.as_uri())
        page.wait_for_selector("body[data-ready]")
        assert (page.problems, page.requested) == ([], [self.path.as_uri()])
        found = page.eval_on_selector_all(".charts .chart", CURVES)
        self.charts = {
            title: {name: dict(map(tuple, own[name])) for name in own} for title, own in found.items()
        }

    def answer(self, topic, run=0):
        return self.page.locator(".run").nth(run).locator(f'dt:text-is("{topic}") + dd').inner_text()

    def chart(self, title):
        return self.page.get_by_role("img", name=title, exact=True)

    def marks(self, title, kind):
        shapes = self.chart(title).evaluate("chart => chart.layout.shapes")
        return [shape["x0"] for shape in shapes if shape.get("name") == kind]

    @property
    def count(self):
        return self.page.inner_text("#count")

    def groups(self, step=None):
        """The ids of the groups that are listed, for a step's address if one is given."""
        if step is not None:
            self.page.select_option("#step", step and f"{step}/sample")
        return self.page.eval_on_selector_all("#groups details", "all => all.map(each => each.dataset.id)")

    def find(self, rollout_id):
        """Searches for a rollout, and returns its row."""
        self.page.fill("#search", rollout_id)
        return self.page.locator(".rollout.found")
