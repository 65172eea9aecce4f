// The charting library and the data are in the page as base64 of gzip, which keeps the file small.
function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

async function start() {
  const [library, data] = await Promise.all([unpack("library").text(), unpack("data").json()]);
  add(document.head, "script", library);
  const open = startBrowser(data);
  for (const link of document.querySelectorAll("[data-find]")) {
    link.addEventListener("click", () => open(link.dataset.run, "", link.dataset.find));
  }
  for (const [number, chart] of data.charts.entries()) {
    await drawChart(document.getElementById(`chart-${number}`), chart, data, open);
    await new Promise((resolve) => setTimeout(resolve)); // The page can be read and scrolled meanwhile.
  }
  document.body.dataset.ready = Math.round(performance.now()); // Milliseconds since the page was opened.
}

start();
