// Numbers as short texts, in the manner of `typeset` in text.py.

const SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹";
const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

export function whole(value) {
  return WHOLE.format(Math.round(value) || 0).replace("-", "−");
}

export function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function powerOfTen(exponent) {
  return (
    "10" +
    String(exponent)
      .replace("-", "⁻")
      .replace(/\d/g, (digit) => SUPERSCRIPTS[digit])
  );
}

export function number(value, digits = 4) {
  if (Number.isNaN(value)) return "NaN";
  const [sign, size] = [value < 0 ? "−" : "", Math.abs(value)];
  if (size === Infinity) return `${sign}∞`;
  const [mantissa, exponent] = size
    .toExponential(digits - 1)
    .split("e")
    .map(Number);
  if (exponent >= 3 && exponent < 6 && digits <= exponent + 1) return sign + whole(size);
  if (exponent >= -3 && exponent < 6) return sign + Number(size.toPrecision(digits));
  return sign + (mantissa === 1 ? "" : `${mantissa}×`) + powerOfTen(exponent);
}

/** The number that a cell begins with, or null. What is not finite counts as the largest. */
export function parsed(text) {
  const plain = text
    .replace(/[−⁻]/g, "-")
    .replaceAll(",", "")
    .replace(/(\d?)×?10(-?[⁰¹²³⁴⁵⁶⁷⁸⁹]+)/, (_, digit, power) => {
      const exponent = power.replace(/[^-]/g, (raised) => SUPERSCRIPTS.indexOf(raised));
      return `${digit || 1}e${exponent}`;
    })
    .replace(/∞|^(NaN|not finite)/, "Infinity")
    .replace(/^>= /, "");
  const value = parseFloat(plain);
  return Number.isNaN(value) ? null : value;
}

/** A value as it was sent: null is NaN, and the infinities are texts. */
export function received(value) {
  return value === null ? NaN : Number(value);
}
