// A report's own data as a source of states.

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).json();
}

export function storedSource(text, { onState, onLink, onError }) {
  const data = unpack(text);
  onLink("stored");

  function answer({ run, head, views }, { view, window, step, log_steps }) {
    const { sheet, log_sheet, moments, zooms } = views[view];
    const holds = (zoom) =>
      zoom.window[0] <= Math.max(window[0], head.span[0]) &&
      Math.min(window[1], head.span[1]) <= zoom.window[1];
    const zoom = window && !log_steps && zooms.find(holds);
    const moment =
      step !== null && (moments.findLast((stored) => stored.step <= step) ?? moments[0]);
    return {
      runs: [run],
      run,
      view,
      log_steps,
      head,
      status: { tone: "info", text: head.span ? "" : "This log holds no steps." },
      sheet: (log_steps && log_sheet) || sheet,
      zoomed: zoom ? { window, panels: zoom.panels } : undefined,
      moment: moment || undefined,
    };
  }

  return {
    watch: (request) =>
      data.then(
        (report) => onState(answer(report, request)),
        () => onError("This report is damaged, or this browser is too old to unpack it."),
      ),
  };
}
