// The conversation with the server. An episode ends with its connection, but the same requests
// give the same episode, so after a break they are sent again.

const RETRY_MS = 1000;

export class Link {
  #socket;
  #listener;
  #accepted = []; // The requests that made the episode.
  #queue = []; // The first is awaiting its answer.

  /** `listener` has onStatus(status), onObservation(observation, request) and onRefusal(message). */
  constructor(listener) {
    this.#listener = listener;
    this.#connect();
  }

  /** The request that is awaiting its answer, or undefined. */
  get pending() {
    return this.#queue[0]?.request;
  }

  /** Requests are answered in order, so none is lost while a run trains. */
  send(request) {
    const isDoubleClick = JSON.stringify(this.#queue.at(-1)?.request) === JSON.stringify(request);
    if (isDoubleClick) return;
    this.#queue.push({ request });
    if (this.#queue.length === 1) this.#sendNext();
  }

  #connect() {
    const url = new URL("ws", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    url.search = location.search;
    this.#socket = new WebSocket(url);
    this.#socket.onopen = () => {
      const replayed = this.#accepted.map((request) => ({ request, isReplay: true }));
      this.#queue = [...replayed, ...this.#queue.filter((entry) => !entry.isReplay)];
      this.#sendNext();
    };
    this.#socket.onmessage = (event) => this.#receive(JSON.parse(event.data));
    this.#socket.onclose = () => {
      this.#listener.onStatus("offline");
      setTimeout(() => this.#connect(), RETRY_MS);
    };
  }

  #sendNext() {
    if (this.#socket.readyState !== WebSocket.OPEN) return;
    if (this.pending) this.#socket.send(JSON.stringify(this.pending));
    this.#listener.onStatus(this.pending ? "busy" : "ready");
  }

  #receive({ type, data }) {
    const { request, isReplay } = this.#queue[0] ?? {};
    if (data.code === "busy") return this.#listener.onRefusal(data.message);
    if (type === "error") {
      if (!isReplay) this.#listener.onRefusal(data.message);
    } else if (!isReplay) {
      this.#accepted = request.type === "step" ? [...this.#accepted, request] : [request];
      this.#listener.onObservation(data.observation, request);
    }
    const moreFollows = type !== "error" && request.type === "baseline" && !data.done;
    if (moreFollows) return;
    this.#queue.shift();
    this.#sendNext();
  }
}
