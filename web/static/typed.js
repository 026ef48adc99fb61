// How the text in a field becomes a value, and back. Text that does not parse is kept as typed, so
// that the scenario is refused and never read in another way than was meant.

export const asNumber = (text) => (/^[+-]?[\d.]+(e[+-]?\d+)?$/i.test(text) && Number.isFinite(+text) ? +text : text);
const asText = (value) => (typeof value === "object" ? JSON.stringify(value) : String(value));

const pairsIn = (text) => text.split(",").filter((part) => part.trim()).map((part) => part.split(/[:=]/).map((word) => word.trim()));

/** `doubt(text)` says what is wrong with text better than the service could. */
const KINDS = {
  number: {
    read: asNumber,
    format: asText,
    doubt: (text) => /^\d[\d.]*(,[\d.]+)+$/.test(text) && `Type ${text} without a comma. Decimals take a point, as in 1.5.`,
  },
  list: {
    read(text) {
      const items = text.split(/[\s,[\]]+/).filter(Boolean).map(asNumber);
      return items.length === 1 ? items[0] : items;
    },
    format: (value) => [value].flat().map(asText).join(", "),
    doubt: (text) => /^[\s,[\]]+$/.test(text) && "This list is empty. Type a value, or clear the field.",
  },
  amounts: {
    read: (text) => KINDS.list.read(text),
    format: (value) => KINDS.list.format(value),
    doubt(text) {
      const word = text.split(/[\s;]+/).find((each) => /^\d+,\d+,?$|^\d+(,\d+)*,0\d/.test(each));
      if (!word) return KINDS.list.doubt(text);
      const parts = word.split(",").filter(Boolean);
      const numbers = [parts.length === 2 && parts.join("."), parts[1].length === 3 && parts.join("")].filter(Boolean);
      return `Does ${parts} mean ${[...numbers, `the list \`${parts.join(", ")}\``].join(" or ")}? Type the one that you mean.`;
    },
  },
  factors: {
    read: (text) => Object.fromEntries(pairsIn(text).map(([rank, factor]) => [rank, asNumber(factor)])),
    format: (value) =>
      typeof value === "object" ? Object.entries(value).map((pair) => pair.join(": ")).join(", ") : asText(value),
    doubt(text) {
      const pairs = pairsIn(text);
      if (pairs.some((pair) => pair.length !== 2)) return "Type each rank with its factor, as in `2: 1.5, 3: 1.1`.";
      const twice = pairs.map(([rank]) => asNumber(rank)).find((rank, index, all) => all.indexOf(rank) < index);
      return twice !== undefined && `Rank ${twice} is given twice. Keep one factor.`;
    },
  },
};

/** Returns {parse(text), format(value), doubt(text)} for a kind of field. Empty text is `undefined`. */
export function typedAs(kind) {
  const { read, format, doubt } = KINDS[kind];
  const parse = (text) => (text === "" ? undefined : doubt(text) ? text : read(text));
  return { parse, format, doubt };
}
