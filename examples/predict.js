// Predictions from an exported model, with no Python:
//   npm install onnxruntime-node
//   node predict.js model.onnx rows.json
// rows.json is a list of objects. Missing values are null; times are ISO text ("2024-03-01", "2024-03-01T09:30Z").
// As in `latewood predict`, a time with no offset is in the training rows' zone, whatever this machine's zone is.
const fs = require("node:fs");
const ort = require("onnxruntime-node");

const MISSING_TIME = -(2n ** 63n);
const SECONDS_PER_DAY = 86400;
const ISO_TIME = /^(\d{4}-\d\d-\d\d)?[T ]?(\d\d:\d\d(?::\d\d)?)?(?:[.,]\d+)? ?(Z|[+-]\d\d(?::?\d\d)?)?$/i;

// onnxruntime-node does not expose a model's metadata, so it is read from the file's protobuf fields.
function* readFields(bytes) {
  let position = 0;
  const readVarint = () => {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      const byte = bytes[position++];
      value += (byte & 127) * scale;
      if (!(byte & 128)) return value;
    }
  };
  while (position < bytes.length) {
    const tag = readVarint();
    const length = readVarint();
    if ((tag & 7) === 2) yield { number: tag >> 3, content: bytes.subarray(position, (position += length)) };
  }
}

function readTimeZones(modelBytes) {
  const METADATA_PROPS = 14;
  for (const { number, content } of readFields(modelBytes)) {
    if (number !== METADATA_PROPS) continue;
    const [key, value] = Array.from(readFields(content), (field) => field.content.toString());
    if (key === "time_zones") return JSON.parse(value);
  }
  throw new Error("the model has no time_zones metadata: export it again");
}

function parseOffset(text) {
  const [, sign, hours = 0, minutes = 0, seconds = 0] = /([+-])(\d\d):?(\d\d)?:?(\d\d)?/.exec(text) ?? [];
  return (sign === "-" ? -1 : 1) * (3600 * hours + 60 * minutes + Number(seconds));
}

// The offset of a local time in a zone. Around a clock change, the earlier offset applies unless only the later fits.
function findOffset(zone, localSeconds) {
  if (typeof zone === "number") return zone;
  const format = new Intl.DateTimeFormat("en-US", { timeZone: zone, timeZoneName: "longOffset" });
  const getOffsetAt = (instant) => parseOffset(format.format(1000 * instant));
  const candidates = [getOffsetAt(localSeconds - SECONDS_PER_DAY), getOffsetAt(localSeconds + SECONDS_PER_DAY)];
  return candidates.find((offset) => getOffsetAt(localSeconds - offset) === offset) ?? candidates[0];
}

// The values of a time input and of its offset input. A number is already in seconds.
function parseTime(value, zone) {
  if (value === null || value === "") return { seconds: MISSING_TIME, offset: 0 };
  if (typeof value === "number") return { seconds: value, offset: findOffset(zone ?? 0, value) };
  const [match, day = "1970-01-01", clock = "00:00", explicitOffset] = ISO_TIME.exec(value.trim()) ?? [];
  const localSeconds = Date.parse(`${day}T${clock}Z`) / 1000;
  if (!match || Number.isNaN(localSeconds)) throw new Error(`"${value}" is not an ISO 8601 time`);
  if (zone === null) return { seconds: localSeconds, offset: 0 };
  const offset = explicitOffset ? parseOffset(explicitOffset) : findOffset(zone, localSeconds);
  return { seconds: localSeconds - offset, offset };
}

function createTensor(type, values) {
  const shape = [values.length];
  if (type === "string") return new ort.Tensor(type, values.map((value) => String(value ?? "")), shape);
  if (type === "float64") return new ort.Tensor(type, Float64Array.from(values, (value) => value ?? NaN), shape);
  return new ort.Tensor(type, BigInt64Array.from(values, BigInt), shape);
}

async function main(modelFile, rowsFile) {
  const session = await ort.InferenceSession.create(modelFile);
  const rows = JSON.parse(fs.readFileSync(rowsFile, "utf8"));
  for (const [name, zone] of Object.entries(readTimeZones(fs.readFileSync(modelFile)))) {
    for (const row of rows.filter((row) => name in row)) {
      const { seconds, offset } = parseTime(row[name], zone);
      row[name] = seconds;
      row[`${name} offset`] ??= offset;
    }
  }
  const feeds = {};
  for (const { name, type } of session.inputMetadata) {
    if (!rows.every((row) => name in row)) throw new Error(`a row lacks "${name}"`);
    feeds[name] = createTensor(type, rows.map((row) => row[name]));
  }
  const outputs = Object.entries(await session.run(feeds));
  const predictions = rows.map((_, row) => Object.fromEntries(outputs.map(([name, { data }]) => [name, data[row]])));
  console.log(JSON.stringify(predictions, (_, value) => (typeof value === "bigint" ? Number(value) : value)));
}

main(process.argv[2], process.argv[3]);
