// JSON that keeps what a JavaScript number would lose: a seed's digits past 2^53, and the sign of a strength of zero.
BigInt.prototype.toJSON = function () { return JSON.rawJSON(String(this)); };

const exact = (value, source) => /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value;

export const numberIn = ({value}) => value === "" ? undefined : exact(Number(value), value);

export const fromJson = text => JSON.parse(text, (_, value, context) => exact(value, context?.source));

export const toJson = whole => JSON.stringify(whole, (_, value) => Object.is(value, -0) ? JSON.rawJSON?.("-0") ?? 0 : value, 2);
