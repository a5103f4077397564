// Unpacks the data, and draws the sections that this profile has something for.

async function unpackData() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function showReport() {
  const data = await unpackData();
  const sections = {
    summary: showSummary,
    comparison: data.comparison && showComparison,
    findings: showFindings,
    operators: data.operators.length > 0 && showOperators,
    chips: data.chip.ipus > 1 && showChips,
    mesh: data.mesh && showMesh,
    pipeline: data.events.step.length > 0 && (isPipelined(data) || hasPasses(data)) && showPipeline,
    timeline: data.events.step.length > 0 && showTimeline,
    memory: showMemory,
    liveness: data.memory.steps.length > 0 && showLiveness,
    roofline: data.operators.some(isOnRoofline) && showRoofline,
  };
  for (const [id, show] of Object.entries(sections)) {
    const section = byId(id);
    // Buttons, since in a notebook's frame a link to a fragment would load the notebook.
    if (show) document.querySelector("nav").append(plainButton(section.dataset.title, () => section.scrollIntoView()));
    else section.hidden = true;
  }
  document.querySelector("main").hidden = false;
  for (const show of Object.values(sections).filter(Boolean)) {
    await show(data);
    await new Promise((resume) => setTimeout(resume)); // Lets the browser paint what is ready.
  }
  byId("status").hidden = true;
}

showReport().catch((error) => {
  fill(byId("status"), `This report could not be drawn (${error}). Write it again, or open it in a newer browser.`);
  byId("status").className = "bad";
  throw error;
});
