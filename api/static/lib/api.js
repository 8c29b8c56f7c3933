// The client for the public HTTP API.

/** @import { ModelInfo, Status } from "./api-types.js" */

/** A failed request. `status` is the HTTP status code, or 0 if there was no response. */
export class ApiError extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * Send a request and return the response. Throw an ApiError unless its status is 2xx.
 * @param {string} method
 * @param {string} url
 * @param {any} [body] Encoded as JSON unless it is a FormData.
 * @param {Record<string, string>} [headers]
 */
export async function sendRequest(method, url, body, headers = {}) {
  if (body !== undefined && !(body instanceof FormData)) {
    [body, headers] = [JSON.stringify(body), { ...headers, "Content-Type": "application/json" }];
  }
  const response = await fetch(url, { method, body, headers }).catch(() => {
    throw new ApiError(0, "The server does not answer.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, detail ?? `The server answered ${response.status}.`);
}

/**
 * Send a request and return the parsed JSON body of the response.
 * @param {string} method
 * @param {string} url
 * @param {object} [body]
 */
export const requestJson = async (method, url, body) => (await sendRequest(method, url, body)).json();

/**
 * Build a multipart body. An array becomes a repeated field, and null or undefined is omitted.
 * @param {Record<string, any>} fields
 */
export function buildFormData(fields) {
  const formData = new FormData();
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values].flat()) if (value != null) formData.append(name, value);
  }
  return formData;
}

/** The API routes and page links of one collection. Each `path` is relative to the collection's URL. */
export class CollectionClient {
  /** @param {string} name */
  constructor(name) {
    this.name = name;
  }

  /**
   * Return the URL of `path`, omitting query parameters that are null or undefined.
   * @param {string} path
   * @param {Record<string, any>} [query]
   */
  getUrl(path, query = {}) {
    const queryString = new URLSearchParams(
      Object.entries(query).filter(([, value]) => value != null),
    ).toString();
    return `/v1/collections/${encodeURIComponent(this.name)}/${path}${queryString && `?${queryString}`}`;
  }

  /** @param {string} imageName */
  getThumbnailUrl(imageName) {
    return this.getUrl(`thumbnails/${encodeURIComponent(imageName)}`);
  }

  /** @param {string} viewName */
  getViewLink(viewName) {
    return `#/${encodeURIComponent(this.name)}/${viewName}`;
  }

  /**
   * @param {string} path
   * @param {Record<string, any>} [query]
   */
  getJson(path, query) {
    return requestJson("GET", this.getUrl(path, query));
  }

  /**
   * Post `body` and return the parsed JSON response.
   * @param {string} path
   * @param {object} [body]
   */
  postRequest(path, body) {
    return requestJson("POST", this.getUrl(path), body);
  }

  /**
   * Validate a table of judgments without importing it. Throw an ApiError if it is invalid.
   * @param {string} kind
   * @param {FormData} body
   */
  validateTable(kind, body) {
    return sendRequest("POST", this.getUrl(`checks/${kind}`), body);
  }

  /** @returns {Promise<ModelInfo[]>} The models, newest first. */
  async listModels() {
    return (await this.getJson("models", { limit: 10000 })).models.toReversed();
  }

  /** @returns {Promise<Status>} The status, which is empty if the collection has no image yet and so does not exist. */
  fetchStatus() {
    return this.getJson("status").catch((error) => {
      if (error.status !== 404) throw error;
      return {
        images: { total: 0, placed: 0, waiting: 0, failed: 0 },
        anchors: 0,
        sources: [],
        warnings: [],
      };
    });
  }
}
