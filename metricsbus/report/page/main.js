// Fills in the header, the alerts and the notes, and starts the two views.

async function start() {
  const { runs, scales } = await unpack("data");
  const named = (run, text) => (runs.length > 1 ? `${run.name}: ${text}` : text);
  document.title = visible(`${runs.map((run) => run.name).join(", ")} · metricsbus report`);

  runs.forEach((run, index) => {
    run.shown = true;
    const box = element("input", { type: "checkbox", checked: true, style: `accent-color: ${cycle(COLOURS, index)}` });
    box.onchange = () => {
      run.shown = box.checked;
      curves.redraw();
    };
    byId("runs").append(element("label", {}, box, element("b", {}, run.name), element("small", {}, `step ${number(run.lastStep)}`)));
    for (const alert of run.alerts) {
      byId("alerts").append(element("li", {}, element("b", {}, `▼ ${named(run, alert.name)}`), alert.message));
    }
  });
  byId("alerts").hidden = !byId("alerts").children.length;
  const notes = runs.flatMap((run) => run.notes.map((note) => named(run, note)));
  byId("notes").hidden = !notes.length;
  byId("notes").textContent = visible([...notes, "The run's record has everything."].join(" "));

  const samples = new Samples(runs, scales);
  const curves = new Curves(runs, (...point) => samples.jump(...point));
  for (const tab of document.querySelectorAll("[data-tab]")) tab.onclick = () => showTab(tab.dataset.tab);
  byId("status").hidden = true;
  await samples.choose();
  // Two frames, in which the charts in view are found and drawn.
  requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(() => (document.body.dataset.ready = true))));
}

start().catch((error) => {
  Object.assign(byId("status"), { hidden: false, textContent: `The report could not be opened: ${error}` });
  throw error;
});
