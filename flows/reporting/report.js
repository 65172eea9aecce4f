// The report's browser of groups. Text from a run only ever goes into textContent.
const runs = JSON.parse(document.getElementById("data").textContent);
const [run, step, filter, search, count, list] = ["run", "step", "filter", "search", "count", "groups"].map((id) =>
  document.getElementById(id),
);
const MAX_SHOWN = 200;
const FILTERS = {
  all: () => true,
  mixed: (outputs) => outputs.some((o) => o.correct) && outputs.some((o) => o.correct === false),
  flat: (outputs) => outputs.every((o) => o.advantage === 0),
  misled: (outputs) => outputs.some((o) => o.correct === false && o.advantage > 0),
};
const figure = (value) => (value === null ? "-" : value.toFixed(3));
const place = (group) => `round ${group.round}, step ${group.step}`;

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function showGroup(group, index) {
  const box = add(list, "details");
  box.open = index === 0;
  const right = group.outputs.filter((o) => o.correct).length;
  add(box, "summary", `${place(group)} · ${right} of ${group.outputs.length} right · ${group.prompt}`);
  add(box, "p", group.prompt, "text");
  if (group.answer !== null) add(box, "p", `Gold answer: ${group.answer}`, "text note");
  const table = add(box, "table");
  const sources = Object.keys(group.outputs[0].sources);
  const head = add(table, "tr");
  add(head, "th", "output", "text");
  for (const name of ["advantage", "reward", ...sources, "verdict", "id"]) add(head, "th", name);
  for (const output of [...group.outputs].sort((a, b) => b.advantage - a.advantage)) {
    const row = add(table, "tr");
    add(row, "td", output.completion, "text");
    add(row, "td", figure(output.advantage), output.advantage > 0 ? "up" : output.advantage < 0 ? "down" : "");
    for (const value of [output.reward, ...sources.map((name) => output.sources[name])]) add(row, "td", figure(value));
    const verdict = output.correct === null ? "-" : output.correct ? "right" : "wrong";
    add(row, "td", verdict + (output.truncated ? ", cut off" : ""));
    add(row, "td", output.rollout_id.split(":")[1], "note").title = output.rollout_id;
    output.steps.forEach((each, number) => {
      const line = add(table, "tr", "", "step note");
      add(line, "td", `step ${number + 1}: ${each.text.trimEnd()}`, "text");
      for (const value of [each.advantage, each.reward]) add(line, "td", figure(value));
    });
  }
}

function showGroups() {
  const { groups, total } = runs[run.value];
  const has = (text) => text.toLowerCase().includes(search.value.toLowerCase());
  const matching = groups.filter(
    (group) =>
      (!step.value || place(group) === step.value) &&
      FILTERS[filter.value](group.outputs) &&
      (has(group.prompt) || group.outputs.some((o) => has(o.completion) || has(o.rollout_id))),
  );
  list.replaceChildren();
  matching.slice(0, MAX_SHOWN).forEach(showGroup);
  const shown = matching.length > MAX_SHOWN ? `, the first ${MAX_SHOWN} shown` : "";
  count.textContent = `${matching.length} match${shown}. This file holds ${groups.length} of the run's ${total} groups.`;
}

function showRun() {
  const places = [...new Set(runs[run.value].groups.map(place))];
  step.replaceChildren(new Option("all", ""), ...places.map((name) => new Option(name)));
  step.value = places.at(-1) ?? "";
  showGroups();
}

run.replaceChildren(...runs.map((each, index) => new Option(each.name, index)));
run.addEventListener("input", showRun);
for (const control of [step, filter, search]) control.addEventListener("input", showGroups);
showRun();
