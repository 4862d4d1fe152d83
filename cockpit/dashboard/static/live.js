// The server as a source of states. A new connection starts from nothing, which is how it catches up.

import { patched } from "./patches.js";

const FIRST_RETRY_MS = 300;
const LONGEST_RETRY_MS = 3000;
const PING_MS = 10000;

/** Calls `onState(state)`, `onLink("connected" | "lost" | "refused")` and `onError(text)`. */
export function liveSource({ onState, onLink, onError }) {
  let socket = null;
  let request = null;
  let delay = FIRST_RETRY_MS;
  let isAnswered = true;

  function send(type, data) {
    if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ type, data }));
  }

  function connect() {
    const address = new URL("ws", location.href);
    address.protocol = address.protocol.replace("http", "ws");
    let state = null;
    socket = new WebSocket(address);
    isAnswered = true;
    socket.onopen = () => {
      delay = FIRST_RETRY_MS;
      onLink("connected");
      if (request) send("watch", request);
    };
    socket.onmessage = (event) => {
      const { type, data } = JSON.parse(event.data);
      isAnswered = true;
      if (type === "patch") onState((state = patched(state, data)));
      else if (type === "error") onError(data.message);
    };
    socket.onclose = reconnect;
  }

  async function reconnect() {
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
    socket = null;
    if (delay === FIRST_RETRY_MS) onLink("lost");
    // A WebSocket does not say why it was refused, and a restarted server may have a new token.
    const answer = await fetch("static/icon.svg", { signal: AbortSignal.timeout(2000) }).catch(
      () => null,
    );
    onLink(answer?.status === 401 ? "refused" : "lost");
    setTimeout(connect, delay);
    delay = Math.min(2 * delay, LONGEST_RETRY_MS);
  }

  // A tunnel that breaks, or a laptop that sleeps, closes nothing.
  setInterval(() => {
    if (socket && !isAnswered) reconnect();
    isAnswered = false;
    send("ping");
  }, PING_MS);

  connect();
  return { watch: (newRequest) => send("watch", (request = newRequest)) };
}
