// The conversation with the server. An episode ends with its connection, but the same requests
// give the same episode, so after a break or a reload they are sent again. They are kept in the
// tab's history for that.

const RETRY_MS = 1000;

export class Link {
  #socket;
  #listener;
  #accepted = history.state?.requests ?? []; // The requests that made the episode.
  #latest;
  #start; // The request that began it, and its first observation.
  #queue = []; // The first is awaiting its answer.

  /** `listener` has onStatus(status), onRefusal(message) and onObservation({opening, first, latest}). */
  constructor(listener) {
    this.#listener = listener;
    this.#queue = (history.state?.waiting ?? []).map((request) => ({ request }));
    this.#connect();
  }

  /** The request that is awaiting its answer, or undefined. */
  get pending() {
    return this.#queue[0]?.request;
  }

  /** Requests are answered in order, so none is lost while a run trains. */
  send(request) {
    if (JSON.stringify(this.#queue.at(-1)?.request) === JSON.stringify(request)) return;
    this.#queue.push({ request });
    this.#remember();
    if (this.#queue.length === 1) this.#sendNext();
  }

  #remember() {
    const waiting = this.#queue.filter((entry) => !entry.isReplay).map((entry) => entry.request);
    history.replaceState({ requests: this.#accepted, waiting }, "");
  }

  #connect() {
    const url = new URL("ws", location.href);
    url.protocol = url.protocol.replace("http", "ws");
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
    this.#listener.onStatus(this.#queue[0]?.isReplay ? "restoring" : this.pending ? "busy" : "ready");
  }

  #receive({ type, data }) {
    const { request, isReplay } = this.#queue[0] ?? {};
    if (data.code === "busy") return this.#listener.onRefusal(data.message);
    const isError = type === "error";
    const moreFollows = !isError && request.type === "baseline" && !data.done;
    if (!moreFollows) {
      this.#queue.shift();
      // A baseline that is at a loss has begun an episode all the same.
      const isAccepted = !isReplay && (!isError || data.code === "no_plan");
      if (isAccepted) this.#accepted = request.type === "step" ? [...this.#accepted, request] : [request];
      this.#remember();
    }
    if (isError) this.#listener.onRefusal(data.message);
    else this.#latest = data.observation;
    if (!isError && this.#latest.episode_state.step_count === 0) this.#start = { opening: request, first: this.#latest };
    // The earlier states of a replay would offer actions that have been taken.
    if (this.#latest && !this.#queue[0]?.isReplay) this.#listener.onObservation({ ...this.#start, latest: this.#latest });
    if (!moreFollows) this.#sendNext();
  }
}
