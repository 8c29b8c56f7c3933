// Number formatting for display. A missing value is shown as a dash.

/** @import { Score } from "./api-types.js" */

/**
 * Format `value` with thousands separators.
 * @param {number} value
 */
export const formatInteger = (value) => value.toLocaleString("en");
/**
 * Format a count with its singular or plural noun, as in "2 images".
 * @param {number} value
 * @param {string} noun
 */
export const formatCount = (value, noun) => `${formatInteger(value)} ${noun}${value === 1 ? "" : "s"}`;
/**
 * Format a fraction between 0 and 1 as a whole percentage.
 * @param {number | null} fraction
 */
export const formatPercent = (fraction) => (fraction == null ? "–" : `${Math.round(100 * fraction)}%`);

/**
 * Format `value` to three significant digits, or as an integer from 1,000 upwards.
 * @param {number | null} value
 */
export function formatNumber(value) {
  if (value == null) return "–";
  return Math.abs(value) >= 1000 ? formatInteger(Math.round(value)) : String(Number(value.toPrecision(3)));
}

/**
 * Summarize a held-out score with the metric that applies to its kind of judgments.
 * @param {Score} score
 */
export function formatScore({ mee, r2, answer_accuracy: accuracy, rating_correlation: correlation }) {
  if (accuracy != null) return `${formatPercent(accuracy)} of answers predicted`;
  return correlation != null
    ? `Correlation ${formatNumber(correlation)}`
    : `Mean error ${formatNumber(mee)}, R² ${formatNumber(r2)}`;
}
