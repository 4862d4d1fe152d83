// Numbers and the protocol's names, as the page writes them.

const NAMES = {
  lr_too_high: "Learning rate too high",
  batchnorm_eval_mode: "BatchNorm in eval mode",
  adam: "Adam",
  adamw: "AdamW",
  rmsprop: "RMSprop",
  sgd: "SGD",
  random: "Mystery task",
};

export function named(name) {
  return NAMES[name] ?? sentence(name.replace(/_0*/g, " "));
}

export function sentence(text) {
  return text[0].toUpperCase() + text.slice(1);
}

/** The protocol sends null for NaN and infinity. */
export function number(value) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size === 0) return "0";
  return size < 1e-3 || size >= 1e3 ? value.toExponential(1) : value.toPrecision(3);
}

export function percent(share) {
  return `${Math.round(100 * share)}%`;
}

export function signed(reward) {
  return `${reward > 0 ? "+" : reward < 0 ? "−" : ""}${Math.abs(reward).toFixed(2)}`;
}

export function toneOf(reward) {
  return reward > 0 ? "good" : reward < 0 ? "error" : "plain";
}
