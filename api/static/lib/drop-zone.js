// A file input that also accepts dropped files and directories.

import { createElement } from "./dom.js";

/**
 * Create a drop zone, which opens the file picker on a click.
 * @param {string} label
 * @param {{multiple?: boolean}} properties Directories are read only if `multiple` is true.
 * @param {(files: File[]) => unknown} onFiles
 */
export function createDropZone(label, properties, onFiles) {
  const input = createElement("input.visually-hidden", { type: "file", ...properties });
  const zone = createElement("label.drop-zone", {}, label, input);
  const emitFiles = (files) => files.length && onFiles([...files]);
  input.onchange = () => {
    emitFiles(input.files);
    input.value = "";
  };
  zone.ondragover =
    zone.ondragleave =
    zone.ondrop =
      async (event) => {
        event.preventDefault();
        zone.classList.toggle("drag-over", event.type === "dragover");
        if (event.type !== "drop") return;
        emitFiles(
          properties.multiple ? await readDroppedFiles(event.dataTransfer) : event.dataTransfer.files,
        );
      };
  return zone;
}

/**
 * Return the dropped files, including those in directories. If a directory was dropped, each file gets a `path`:
 * relative to the directory if it was the only entry, and otherwise starting with the entry's name.
 * @param {DataTransfer} dataTransfer
 */
async function readDroppedFiles({ items, files }) {
  const entries = [...items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!entries.some((entry) => entry.isDirectory)) return [...files];
  return collectFiles(entries.length === 1 ? await listDirectory(entries[0]) : entries, "");
}

async function collectFiles(entries, pathPrefix) {
  const files = [];
  for (const entry of entries) {
    const path = pathPrefix + entry.name;
    if (entry.isDirectory) files.push(await collectFiles(await listDirectory(entry), `${path}/`));
    else
      files.push(
        Object.assign(await new Promise((resolve, reject) => entry.file(resolve, reject)), { path }),
      );
  }
  return files.flat();
}

async function listDirectory(directory) {
  const reader = directory.createReader();
  const entries = [];
  // readEntries returns at most 100 entries per call.
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return entries;
    entries.push(...batch);
  }
}
