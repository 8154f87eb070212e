// JSON parsing and printing that keep what a JavaScript number would lose: a seed's digits past 2^53, and the sign of a strength of zero.
BigInt.prototype.toJSON = function () { return JSON.rawJSON(String(this)); };

const losslessNumber = (value, source) => /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value;

export const readNumber = ({value}) => value === "" ? undefined : losslessNumber(Number(value), value);

export const fromJson = text => JSON.parse(text, (_, value, context) => losslessNumber(value, context?.source));

export const toJson = root => JSON.stringify(root, (_, value) => Object.is(value, -0) ? JSON.rawJSON?.("-0") ?? 0 : value, 2);
