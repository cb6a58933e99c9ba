// Saves usage rows as a file, in the format of `origin-limit export`.

/** @type {(keyof UsageRow)[]} */
const CSV_COLUMNS = ["id", "label", "start", "end", "limit", "credit", "used", "overage"];

/** @type {(value: string | number | null) => string} Escapes control characters and formulas. */
const formatCsvField = (value) => {
  const text = String(value ?? "")
    .replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`)
    .replace(/(?<=^|;)(?=[ "]*[=+\-@'])/g, "'");
  return /[",]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
};

/** @type {(fileName: string, rows: UsageRow[]) => void} */
const saveCsv = (fileName, rows) => {
  const lines = [CSV_COLUMNS, ...rows.map((row) => CSV_COLUMNS.map((column) => formatCsvField(row[column])))].map((fields) => `${fields.join(",")}\n`);
  // Excel reads a file without a byte order mark in a legacy encoding.
  const url = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href: url, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
};
