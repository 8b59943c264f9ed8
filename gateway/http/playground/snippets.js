// A request as a program. These are told whether there is a key, but never the key itself.

const KEY_VARIABLE = "LOGITGATE_API_KEY";
const WIDTH = 96;
const JSON_SYNTAX = { indent: "  ", words: {} };
const PYTHON_SYNTAX = { indent: "    ", words: { true: "True", false: "False", null: "None" } };
// The openai SDK takes any other field in `extra_body`.
const SDK_FIELDS = [
  "model",
  "messages",
  "response_format",
  "temperature",
  "max_tokens",
  "stream",
  "stream_options",
];

export function curl(baseUrl, { path, body }, hasKey) {
  return [
    `curl ${body.stream ? "--no-buffer " : ""}${shellQuoted(baseUrl + path)}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    `-d ${shellQuoted(literal(body, JSON_SYNTAX, "  "))}`,
  ].join(" \\\n  ");
}

export function python(baseUrl, request, hasKey) {
  const key = hasKey ? `os.environ["${KEY_VARIABLE}"]` : '"unused"';
  // The SDK's chat method can't leave the model out.
  const isChat = request.path === "/chat/completions" && request.body.model;
  return [
    ...(hasKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(baseUrl)}, api_key=${key})`,
    ...(isChat ? chatCall(request) : plainCall(request)),
  ].join("\n");
}

function chatCall({ body }) {
  const own = entries(body).filter(([name]) => SDK_FIELDS.includes(name));
  const extra = entries(body).filter(([name]) => !SDK_FIELDS.includes(name));
  if (extra.length) own.push(["extra_body", Object.fromEntries(extra)]);
  const streamed = [
    "for chunk in reply:",
    "    for choice in chunk.choices:",
    '        print(choice.delta.content or "", end="", flush=True)',
  ];
  return [
    "reply = client.chat.completions.create(",
    ...own.map(argument),
    ")",
    ...(body.stream ? streamed : ["print(reply.choices[0].to_json())"]),
  ];
}

function plainCall({ path, body }) {
  return [
    "reply = client.post(",
    `    "${path}",`,
    argument(["body", body]),
    "    cast_to=object,",
    ")",
    "print(reply)",
  ];
}

function argument([name, value]) {
  return `    ${name}=${literal(value, PYTHON_SYNTAX, "    ", name.length)},`;
}

/** On one line if it fits after `taken` more columns. JSON's strings and numbers are Python's too. */
function literal(value, syntax, margin, taken = 0) {
  if (typeof value === "string") return JSON.stringify(value);
  if (typeof value !== "object" || value === null) return syntax.words[value] ?? String(value);
  const isList = Array.isArray(value);
  const inner = margin + syntax.indent;
  const items = entries(value).map(([name, item]) => {
    const key = isList ? "" : `${JSON.stringify(name)}: `;
    return key + literal(item, syntax, inner, key.length);
  });
  const [open, close] = isList ? "[]" : "{}";
  const oneLine = open + items.join(", ") + close;
  const fits = !oneLine.includes("\n") && margin.length + taken + oneLine.length <= WIDTH;
  if (fits || !items.length) return oneLine;
  return `${open}\n${items.map((item) => inner + item).join(",\n")}\n${margin}${close}`;
}

function entries(object) {
  return Object.entries(object).filter(([, value]) => value !== undefined);
}

/** Within single quotes, only a single quote means anything to a shell. */
function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}
