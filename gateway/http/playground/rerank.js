// Documents in the order of their relevance to a query.

import { fetchJson } from "./api.js";
import { lines } from "./fields.js";
import { ofKind } from "./models.js";
import { bars } from "./views.js";

export function rerank({ fields, output }) {
  function request() {
    const body = { query: fields.query.value, documents: lines(fields.documents) };
    return { path: "/rerank", body };
  }

  async function run(sent, signal) {
    output.replaceChildren();
    const { results, usage } = await fetchJson(sent, signal);
    const rows = results.map((each) => ({
      label: sent.body.documents[each.index],
      value: each.relevance_score,
    }));
    output.append(bars(rows, (score) => score.toFixed(4)));
    return [`${usage.total_tokens} tokens in`];
  }

  return { models: ofKind("reranker"), request, run };
}
