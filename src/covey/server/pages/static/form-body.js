// Reads a form's controls into the body of a request. These attributes say how:
//
//   On a control
//     data-path         where the value goes, as a JSON list of keys. An empty control is left out.
//     data-type         "text", "number", "files" or "json"
//     data-if-edited    leave the control out unless the user has changed its text
//     data-must-be      "object", or "value" for any JSON but null, which the server reads as absent
//     data-name         the control's name in error messages
//   On the button that was pressed
//     data-sends        more fields, as a JSON object
//     data-without      a field to leave out
//     data-needs        a field that must not be empty
//     data-contradicts  a field that must be empty

// Where the browser can, numbers go as they were typed: a long id does not fit in a double.
const keepDigits = (_, value, context) =>
  typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/;

const READERS = {
  text: (control) => control.value,
  number: ({ value }) => (JSON_NUMBER.test(value) ? JSON.parse(value, keepDigits) : Number(value)),
  files: (control) => Promise.all([...control.files].map(attachment)),
  json: readJson,
};

export function readJson(control) {
  const name = control.dataset.name ?? JSON.parse(control.dataset.path).join(".");
  const { mustBe } = control.dataset;
  if (!control.value.trim()) throw new Error(`${name} is empty.`);
  let value;
  try {
    value = JSON.parse(control.value, keepDigits);
  } catch (error) {
    throw new Error(`${name} is not valid JSON: ${error.message}`);
  }
  if (mustBe && value === null) throw new Error(`${name} cannot be null.`);
  if (mustBe === "object" && !control.value.trim().startsWith("{")) {
    throw new Error(`${name} should be a JSON object, with all the arguments.`);
  }
  return value;
}

export const isEdited = (control) => control.value !== control.defaultValue;

function attachment(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, base64: reader.result.split(",")[1] ?? "" });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach it again.`));
    reader.readAsDataURL(file);
  });
}

export async function bodyOf(form, { without, needs, contradicts, sends = "{}" } = {}) {
  const body = JSON.parse(sends);
  for (const control of form.querySelectorAll("[data-path]")) {
    const path = JSON.parse(control.dataset.path);
    const isGiven = "ifEdited" in control.dataset ? isEdited(control) : control.value !== "";
    if (path[0] === without || !(isGiven || path[0] === needs)) continue;
    if (path[0] === contradicts) {
      throw new Error(`${control.dataset.name} does not go with this answer. Clear it first.`);
    }
    const name = path.pop();
    const holder = path.reduce((above, key) => setDefault(above, key, {}), body);
    setDefault(holder, name, await READERS[control.dataset.type](control));
  }
  return body;
}

// As Python's `setdefault`. A schema may name a field "constructor", which every object inherits.
function setDefault(holder, key, value) {
  if (!Object.hasOwn(holder, key)) Object.defineProperty(holder, key, { value, enumerable: true });
  return holder[key];
}
