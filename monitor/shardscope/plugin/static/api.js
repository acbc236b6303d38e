// Requests to the plugin. URLs are relative to this file, so they survive --path_prefix.

export async function ask(route, parameters = {}) {
  const url = new URL(route, import.meta.url);
  for (const [name, value] of Object.entries(parameters)) {
    if (value != null && value !== false && value !== "") url.searchParams.set(name, value);
  }
  const response = await fetch(url).catch(() => null);
  if (!response?.ok) throw new Error("TensorBoard does not answer. Is it still running?");
  const answer = await response.json();
  if (answer.error) throw new Error(answer.error);
  return answer;
}

export function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Float64Array(bytes.buffer);
}

/** Asks again only if the parameters have changed, or the version of the run. */
export class CachedRoute {
  constructor(route, convert = (answer) => answer) {
    this.route = route;
    this.convert = convert;
  }

  async ask(parameters, version) {
    const key = JSON.stringify([parameters, version]);
    if (this.latest?.key === key) return this.latest.answer;
    const answer = this.convert(await ask(this.route, parameters));
    this.latest = { key, answer };
    return answer;
  }
}
