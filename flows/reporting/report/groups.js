// The browser of groups. Text from a run only ever goes into textContent.
const PAGE_SIZE = 100;
const ID = /^(round-\d+\/(?:step-\d+\/)?[a-z_]+):\S+$/;
const FILTERS = {
  all: () => true,
  mixed: (group) => group.right > 0 && group.right < group.judged,
  flat: (group) => group.range === 0,
  misled: (group) => group.rollouts.some((each) => each.correct === false && each.advantage > 0),
  failed: (group) => group.rollouts.some((each) => each.errors.length),
  dropped: (group) => group.rollouts.some((each) => each.left_out),
};
const SORTS = {
  sampled: () => 0,
  worst: (group) => group.reward ?? -Number.MAX_VALUE,
  best: (group) => -(group.reward ?? -Number.MAX_VALUE),
  widest: (group) => -group.range,
  longest: (group) => -group.length,
};
const figure = (value) => (value === null ? "none" : value.toFixed(3));
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const nameOf = (batch) => (batch.step === null ? batch.address : `step ${batch.step}`);

const isUncut = (group) => group.is_fair && !group.rollouts.some((each) => each.text.includes(" […] "));
const isWhole = (batches) => batches.every((batch) => batch.step === null || batch.groups.filter(isUncut).length === batch.total);

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function addMarked(parent, text, phrase) {
  const box = add(parent, "div", "", "text");
  (phrase ? text.split(phrase) : [text]).forEach((part, index) => (index % 2 ? add(box, "mark", part) : box.append(part)));
}

function showRollout(parent, rollout, weights, { text, phrase }) {
  const row = add(parent, "div", "", "rollout");
  row.dataset.id = rollout.id;
  row.classList.toggle("left-out", Boolean(rollout.left_out));
  row.classList.toggle("found", rollout.id === text);
  addMarked(row, rollout.text, phrase);
  const figures = add(row, "div", "", "figures");
  if (rollout.advantage !== null) {
    const tone = rollout.advantage > 0 ? "good" : rollout.advantage < 0 ? "bad" : "";
    add(add(figures, "div"), "strong", `advantage ${figure(rollout.advantage)}`, tone);
  }
  const verdict = rollout.correct === null ? "" : rollout.correct ? "right" : "wrong";
  const grade = [null, 0, 1].includes(rollout.label) ? "" : `label ${figure(rollout.label)}`;
  add(figures, "div", [weights.length && `reward ${figure(rollout.reward)}`, verdict, grade].filter(Boolean).join(" · "));
  rollout.steps.forEach((step, number) => {
    add(row, "div", `step ${number + 1}: ${step.text.trimEnd()}`, "text step note");
    add(row, "div", `${figure(step.reward)}, advantage ${figure(step.advantage)}`, "figures note");
  });
  const facts = add(row, "div", "", "facts note");
  add(facts, "span", rollout.id);
  weights.forEach(([name, weight], index) => add(facts, "span", `${name} ${figure(rollout.sources[index])} × ${weight}`));
  if (rollout.truncated) add(facts, "strong", "It was cut off.");
  if (rollout.left_out) add(facts, "strong", `It was left out, because ${rollout.left_out}.`);
  for (const error of rollout.errors) add(facts, "span", error, "bad");
}

function showGroup(parent, { batch, group }, isOpen, query) {
  const box = add(parent, "details");
  box.dataset.id = group.id;
  const labelled = group.judged < group.size ? " labelled" : "";
  const facts = [
    nameOf(batch),
    group.reward !== null && `reward ${figure(group.reward)}`,
    group.judged && `${group.right} of ${group.judged}${labelled} right`,
    FILTERS.failed(group) && "errors",
    group.rollouts.every((each) => each.left_out) && "left out",
  ];
  const summary = add(box, "summary");
  add(summary, "span", `${facts.filter(Boolean).join(" · ")} · `, "note");
  add(summary, "span", group.question);
  const fill = () => {
    if (box.children.length > 1) return;
    add(box, "p", group.prompt ?? group.question, "text");
    const answer = group.answer === null ? "" : `Reference answer: ${group.answer}\n`;
    const held = group.rollouts.length < group.size ? `\nThis file holds ${group.rollouts.length} of its ${group.size} rollouts.` : "";
    add(box, "p", `${answer}Prompt id: ${group.prompt_id}${held}`, "text note");
    const ranked = [...group.rollouts].sort((a, b) => b.advantage - a.advantage || b.reward - a.reward);
    for (const rollout of ranked) showRollout(box, rollout, batch.weights, query);
  };
  box.addEventListener("toggle", fill);
  box.open = isOpen;
  if (isOpen) fill();
}

// Return the chart of the share of each step's rollouts that have the phrase. Only the fair samples count.
function habitOf(runs, phrase) {
  const pointOf = (batch) => {
    const rollouts = batch.groups.filter((group) => group.is_fair).flatMap((group) => group.rollouts);
    const found = rollouts.filter((each) => phrase.test(each.text)).length;
    const y = rollouts.length ? found / rollouts.length : null;
    return { x: batch.step, y, place: batch.address, note: `${found} of ${counted(rollouts.length, "rollout")}` };
  };
  const series = runs.map((run, number) => ({
    name: "with the phrase",
    run: number,
    points: run.batches.filter((batch) => batch.step !== null).map(pointOf),
  }));
  return series.some((each) => each.points.some((point) => point.y)) && { series, is_share: true, x_title: "step" };
}

// Set the browser up, and return a function that opens a run's batch, or else searches that run.
function startBrowser(data) {
  const ids = ["run", "step", "filter", "sort", "search", "count", "groups", "more", "habit"];
  const [run, step, filter, sort, search, count, list, more, habit] = ids.map((id) => document.getElementById(id));
  let showMore;

  function queryOf() {
    const text = search.value.trim();
    const pattern = (search.value.trim() && search.value).replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
    return { text, address: text.match(ID)?.[1], phrase: text && new RegExp(`(${pattern})`, "i") };
  }

  function matches(group, { text, address, phrase }) {
    if (address) return group.id === text || group.id === text.replace(/\.\d+$/, "");
    const texts = (each) => [each.text, each.id, ...each.errors];
    return !text || [group.prompt ?? group.question, group.prompt_id, ...group.rollouts.flatMap(texts)].some((each) => phrase.test(each));
  }

  function describe(found, batches, query) {
    const { path, batches: all } = data.runs[run.value];
    const named = all.find((batch) => batch.address === query.address);
    const scope = named ? [named] : batches;
    const [held, total] = [sum(scope.map((batch) => batch.groups.length)), sum(scope.map((batch) => batch.total))];
    const isOne = scope.length === 1;
    const sentences = [`${counted(found.length, "group")} shown.`];
    if (query.address && !named) sentences.push(`This run has no rollouts at ${query.address}.`);
    else sentences.push(`This file holds ${held.toLocaleString("en")} of the ${counted(total, "group")} of ${isOne ? nameOf(scope[0]) : "the run"}.`);
    if (held < total && isOne) sentences.push(`For all of them, run: grpo-flow report ${path} --step ${scope[0].step ?? scope[0].address}`);
    if (query.text && !query.address && !isWhole(all)) {
      const quoted = `'${search.value.replaceAll("'", "'\\''")}'`;
      sentences.push(`It lacks some text, so to count this phrase exactly, run: grpo-flow report ${path} --phrase=${quoted}`);
    }
    return sentences.join(" ");
  }

  function showGroups() {
    const query = queryOf();
    const batches = data.runs[run.value].batches.filter((batch) => !step.value || batch.address === step.value);
    const found = batches
      .flatMap((batch) => batch.groups.map((group) => ({ batch, group })))
      .filter(({ group }) => FILTERS[filter.value](group) && matches(group, query))
      .sort((a, b) => SORTS[sort.value](a.group) - SORTS[sort.value](b.group));
    list.replaceChildren();
    showMore = () => {
      const shown = list.children.length;
      found.slice(shown, shown + PAGE_SIZE).forEach((each, index) => showGroup(list, each, shown + index === 0, query));
      more.hidden = list.children.length === found.length;
    };
    showMore();
    count.textContent = describe(found, batches, query);
  }

  function showHabit() {
    const { text, address, phrase } = queryOf();
    const chart = text && !address && habitOf(data.runs, phrase);
    habit.hidden = !chart;
    if (!chart) return;
    const among = isWhole(data.runs.flatMap((each) => each.batches))
      ? "each step's rollouts that have it"
      : "a small random sample of each step's rollouts that have it, unless it was cut from their middle";
    habit.querySelector("figcaption").textContent = `The share of ${among}. Upper and lower case count alike.`;
    drawChart(habit.querySelector(".chart"), chart, data, (number, address) => open(number, address, search.value));
  }

  function showRun(address) {
    const { batches, asked } = data.runs[run.value];
    const label = ({ step, address, note }) =>
      step === null ? address : `${step}: ${address.replace("/sample", "")}${note && ` (${note})`}`;
    step.replaceChildren(new Option("all", ""), ...batches.map((batch) => new Option(label(batch), batch.address)));
    const stopped = batches.find((batch) => batch.note.endsWith("not trained on"));
    const usual = asked[0] ?? (stopped ?? batches.findLast((batch) => batch.step !== null))?.address;
    step.value = address ?? (search.value ? "" : (usual ?? ""));
    showGroups();
  }

  function open(number, address, text = "") {
    [run.value, filter.value, search.value] = [number, "all", text];
    showRun(address);
    if (!text || !address) showHabit();
    document.getElementById("browser").scrollIntoView();
  }

  run.replaceChildren(...data.runs.map((each, index) => new Option(each.name, index)));
  run.addEventListener("input", () => showRun());
  for (const control of [step, filter, sort]) control.addEventListener("input", showGroups);
  search.addEventListener("input", () => {
    if (queryOf().address) filter.value = "all";
    showRun();
    showHabit();
  });
  more.addEventListener("click", () => showMore());
  showRun();
  return open;
}
