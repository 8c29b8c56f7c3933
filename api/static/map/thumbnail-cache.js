// The map's thumbnails, fetched on demand with limited concurrency.

/** @import { CollectionClient } from "../lib/api.js" */

const MAX_CONCURRENT_REQUESTS = 4;
const EVICTION_THRESHOLD = 1500;

export class ThumbnailCache {
  #images = new Map();
  #queuedIds = [];
  #activeRequestCount = 0;

  /**
   * @param {CollectionClient} collection
   * @param {() => void} onLoad Called after each request succeeds or fails.
   */
  constructor(collection, onLoad) {
    this.collection = collection;
    this.onLoad = onLoad;
  }

  /**
   * Return the thumbnail of `id`, or null unless it has loaded.
   * @param {number} id
   * @returns {HTMLImageElement | null}
   */
  getImage(id) {
    const image = this.#images.get(id);
    return image?.complete && image.naturalWidth ? image : null;
  }

  /**
   * Replace the request queue with the uncached `ids`. Above the eviction threshold, evict all other images.
   * @param {number[]} ids
   */
  requestImages(ids) {
    if (this.#images.size > EVICTION_THRESHOLD) {
      const requestedIds = new Set(ids);
      this.#images = new Map([...this.#images].filter(([id]) => requestedIds.has(id)));
    }
    this.#queuedIds = ids.filter((id) => !this.#images.has(id));
    this.#startRequests();
  }

  #startRequests() {
    while (this.#activeRequestCount < MAX_CONCURRENT_REQUESTS && this.#queuedIds.length) {
      const [id, image] = [this.#queuedIds.shift(), new Image()];
      this.#activeRequestCount++;
      this.#images.set(id, image);
      image.onload = image.onerror = () => {
        this.#activeRequestCount--;
        this.onLoad();
        this.#startRequests();
      };
      image.src = this.collection.getUrl(`map/thumbnails/${id}`);
    }
  }
}
