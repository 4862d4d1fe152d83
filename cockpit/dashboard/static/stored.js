// A report's own data as a source of states.

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).json();
}

/** The counts of the window alone. Of the rows, the page leaves out those that lie outside. */
function eventsWithin([first, last], steps, { rows }) {
  const counts = Object.entries(steps).map(([lane, all]) => [
    lane,
    all.filter((step) => step >= first && step <= last).length,
  ]);
  return { counts: counts.filter(([, count]) => count), rows };
}

export function storedSource(text, { onState, onLink, onError }) {
  const data = unpack(text);
  onLink("stored");

  function answer({ run, head, views, event_steps }, { view, window, step, log_steps }) {
    const { sheet, log_sheet, moments, zooms } = views[view];
    const holds = (zoom) =>
      zoom.window[0] <= Math.max(window[0], head.span[0]) &&
      Math.min(window[1], head.span[1]) <= zoom.window[1];
    const zoom = window && zooms.find(holds);
    const events = zoom?.events ?? sheet.events;
    const moment =
      step !== null && (moments.findLast((stored) => stored.step <= step) ?? moments[0]);
    return {
      runs: [[run, run]],
      run,
      view,
      log_steps,
      head,
      status: { tone: "info", text: head.span ? "" : "This log holds no steps." },
      sheet: (log_steps && log_sheet) || sheet,
      zoomed: window && {
        window,
        panels: (!log_steps && zoom?.panels) || {},
        events: events && eventsWithin(window, event_steps, events),
      },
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
