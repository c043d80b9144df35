// Lists the routes and their fields from the server's OpenAPI document. It needs no internet.

import { call } from "./api.js";
import { $, reporting } from "./page.js";

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Descriptions are Markdown, of which only `code` is used. */
function prose(text = "") {
  const parts = text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
  return element("p", "", ...parts);
}

function route(method, path, { description, requestBody }, resolve) {
  const [body] = Object.values(requestBody?.content ?? {});
  const { properties = {}, required = [] } = resolve(body?.schema ?? {});
  const rows = Object.entries(properties).flatMap(([name, field]) => {
    const types = (field.anyOf ?? [field]).map(resolve).flatMap((one) => one.enum ?? one.type);
    const facts = [types.filter((type) => type && type !== "null").join(" | ")];
    if (required.includes(name)) facts.push("required");
    if (field.default != null) facts.push(`default ${JSON.stringify(field.default)}`);
    const hint = element("span", "hint", facts.join(", "));
    return [element("code", "", name), element("div", "", prose(field.description), hint)];
  });
  const title = element("h2", "", `${method.toUpperCase()} ${path}`);
  const table = rows.length ? [element("div", "fields", ...rows)] : [];
  return element("section", "card", title, prose(description), ...table);
}

reporting("problem", async () => {
  const { paths, components } = await (await call("../openapi.json")).json();
  const resolve = (schema) => components.schemas[schema.$ref?.split("/").pop()] ?? schema;
  for (const [path, methods] of Object.entries(paths)) {
    for (const [method, operation] of Object.entries(methods)) {
      $("routes").append(route(method, path, operation, resolve));
    }
  }
});
