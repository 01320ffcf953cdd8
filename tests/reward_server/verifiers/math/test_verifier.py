"""The math verifier's rules. All cases are model-labelled."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reward_server import InvalidReference
from reward_server.protocol import Item
from reward_server.verifiers.math.verifier import MathVerifier

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def reward(response, reference, prompt=None, truncated=False, **options):
    item = Item(response=response, reference=reference, prompt=prompt, truncated=truncated)
    return MathVerifier(**options).judge(item).reward


def table(text):
    return [tuple(cell.strip().replace("⏎", "\n") for cell in line.split("¦")) for line in text.strip().splitlines()]


# reference ¦ answer
EQUAL = r"""
025 ¦ 25
25 ¦ \text{25}
72.0 ¦ 72
0 ¦ -0.0
1000000 ¦ 1 000 000
1000000 ¦ 10^6
2500000 ¦ 2.5 \text{ million}
0.00031 ¦ 3.1 \times 10^{-4}
0.00031 ¦ 3.1e-4
3.5 ¦ 3{,}5
3.5 ¦ 3½
-2.5 ¦ -2\frac12
6 ¦ 2(3)
\frac{1}{3} ¦ 0.\overline{3}
\frac{1}{6} ¦ 0.1\overline{6}
\frac{4}{33} ¦ 0.121212...
\frac{3}{4} ¦ {3 \over 4}
\frac{3}{4} ¦ 3:4
\frac{3}{4} ¦ \frac{3}{4} = 0.75
\frac{2}{3} ¦ \frac23 \approx 0.667
2:3:5 ¦ 4:6:10
4:30 \text{ p.m.} ¦ 4:30 PM
4:30 \text{ p.m.} ¦ 16:30
12 ¦ twelve
12 ¦ 12\text{th}
12 ¦ 12^{\text{th}}
12 ¦ 12 \text{ m}
12 ¦ 12 m
12 ¦ 12cm
12 ¦ 12\,\mathrm{m/s^2}
12 ¦ 12 \text{ km/h}
12 ¦ 12 \text{ miles per hour}
12 ¦ 12 \text{ red apples}
12 ¦ 12\ \text{cm}^{3}
12 ¦ 12 \text{ units squared}
12 ¦ 12^\circ\text{C}
12 ¦ 12元
1200 ¦ 1,200 \text{ dollars}
-5 ¦ -\$5
12 \text{ feet} ¦ 12 ft
9\pi ¦ 9\pi \text{ cm}^2
0.125 ¦ 12.5\%
33\frac{1}{3}\% ¦ \frac{1}{3}
45^\circ ¦ \frac{\pi}{4}
45^\circ ¦ 45 \text{ degrees}
\frac12 ¦ \sin 30^\circ
1011_2 ¦ 1011_{2}
1011_2 ¦ 1011
2\sqrt{2} ¦ 2 sqrt(2)
2\sqrt{2} ¦ 2√2
2\sqrt{2} ¦ 2^{3/2}
2\sqrt{2} ¦ 2**1.5
\frac{\sqrt{3}}{3} ¦ \frac{1}{\sqrt3}
\sqrt{2}+1 ¦ \frac{1}{\sqrt{2}-1}
\sqrt{2}+\sqrt{3} ¦ \sqrt{5+2\sqrt{6}}
\frac{\sqrt6-\sqrt2}{4} ¦ \sin\frac{\pi}{12}
-2 ¦ \sqrt[3]{-8}
1 ¦ \sqrt[3]{2+\sqrt5}+\sqrt[3]{2-\sqrt5}
3\ln 2 ¦ \ln 8
\log_2 3 ¦ \frac{\ln 3}{\ln 2}
\frac{\pi}{4} ¦ \arctan(1)
\frac{\pi}{4} ¦ pi/4
\frac{\pi}{4} ¦ 0.25π
120 ¦ 5!
252 ¦ \dbinom{10}{5}
252 ¦ {10 \choose 5}
2^{2024} ¦ 4^{1012}
2^{10^{100}} ¦ 2^{10^{100}}
2i ¦ (1+i)^2
\frac{1}{2}-\frac{1}{2}i ¦ \frac{1}{1+i}
-1 ¦ e^{i\pi}
1+\sqrt{3}i ¦ 2e^{i\pi/3}
1+\sqrt{3}i ¦ 1 + \mathrm{i}\sqrt{3}
\infty ¦ +\infty
\infty ¦ infinity
x^2-1 ¦ (x-1)(x+1)
x^2-1 ¦ x² − 1
\frac{x}{2} ¦ 0.5x
\frac{x}{2} ¦ 1/2 x
\frac{1}{x}+\frac{1}{y} ¦ \frac{x+y}{xy}
\frac{n(n+1)}{2} ¦ \binom{n+1}{2}
2^{n+1}-2 ¦ 2(2^n-1)
(-1)^{n+1} ¦ -(-1)^n
n \cdot n! ¦ (n+1)!-n!
\sin 2x ¦ 2\sin x\cos x
\sec^2 x ¦ 1+\tan^2 x
\cot x ¦ \frac{\cos(x)}{\sin(x)}
|x| ¦ \sqrt{x^2}
2\ln x ¦ \ln(x^2)
\sqrt{ab} ¦ \sqrt{a}\sqrt{b}
e^{2x} ¦ \exp(2x)
xyz ¦ zyx
ad-bc ¦ da - cb
a_1+a_2 ¦ a_{2}+a_{1}
2\theta+\gamma ¦ \gamma+2θ
y = 2x+3 ¦ 2x - y + 3 = 0
y = 2x+3 ¦ y - 5 = 2(x-1)
y = 2x+3 ¦ f(x) = 3+2x
y = 2x+3 ¦ 2x+3
3x-4y+5=0 ¦ -6x+8y=10
\frac{x^2}{4}+\frac{y^2}{9}=1 ¦ 9x^2+4y^2=36
(x-1)^2+y^2=4 ¦ x^2+y^2-2x-3=0
x=5 ¦ 5=x
5 ¦ x = 5
33 ¦ m+n=33
40 ¦ \angle ABC = 40^\circ
40 ¦ \text{Area} = 40
x+y \le 3 ¦ 6 \geq 2x+2y
[2,\infty) ¦ x \ge 2
[2,\infty) ¦ x >= 2
[2,\infty) ¦ \{x \mid x \geq 2\}
[2,\infty) ¦ [2, +\infty)
x \in (1,3] ¦ 3 \ge x > 1
(1,3) ¦ x>1 \text{ and } x<3
(-3,3) ¦ |x|<3
(-\infty,1)\cup(3,\infty) ¦ x<1 \text{ or } x>3
(-\infty,1)\cup(3,\infty) ¦ (3, inf) U (-inf, 1)
(-\infty,1)\cup(1,\infty) ¦ x \neq 1
(-\infty,1)\cup(1,\infty) ¦ \mathbb{R}\setminus\{1\}
(-\infty,\infty) ¦ \text{all real numbers}
\{0\}\cup[1,\sqrt2] ¦ x=0 \text{ or } 1\le x\le 2^{1/2}
\emptyset ¦ \text{no solution}
-2, 2 ¦ \pm 2
-2, 2 ¦ x = 2 \text{ or } x = -2
-2, 2 ¦ x_1 = 2,\ x_2 = -2
-2, 2 ¦ \{2, -2\}
\frac{1\pm\sqrt5}{2} ¦ \frac12-\frac{\sqrt5}{2}, \frac{1+\sqrt5}{2}
\{1\pm\sqrt2, 7\} ¦ 7, 1-\sqrt2, \text{ and } 1+\sqrt2
100,200 ¦ 200, 100
100, 200 ¦ 100,200
1000, 2500 ¦ 2,500 and 1,000
(1,200) ¦ (1, 200)
(2,3) ¦ x=2, y=3
(2,3) ¦ y=3, x=2
(2,3) ¦ (x,y)=(2,3)
x=2,y=3 ¦ (2, 3)
x=2,y=3 ¦ \begin{cases} y=3 \\ x=2 \end{cases}
(1,2),(-1,2) ¦ (\pm 1, 2)
(1,2),(3,4) ¦ \{(3,4),(1,2)\}
(1,2,3) ¦ \langle 1,2,3 \rangle
\begin{pmatrix}1\\2\\3\end{pmatrix} ¦ (1,2,3)
\begin{pmatrix}1/3\\2/3\end{pmatrix} ¦ \frac13\begin{bmatrix}1\\2\end{bmatrix}
\begin{pmatrix}1&2\\3&4\end{pmatrix} ¦ [[1,2],[3,4]]
\begin{pmatrix}1&2\\3&4\end{pmatrix} ¦ A = \begin{bmatrix} 1 & 2 \\[2pt] 3 & 2^2 \\ \end{bmatrix}
\text{(B)} ¦ \textbf{(B)}\ 12
12 ¦ \textbf{(B)}\ 12
B ¦ b
\text{Monday} ¦ monday
\text{parabola} ¦ \text{a parabola}
0.333 ¦ \frac13
3.14 ¦ \pi
1.414 ¦ 1.41421
1.41\ldots ¦ \sqrt2
0.67 ¦ \frac23
30 ¦ \binom{5}{2}\binom{3}{1}
10 ¦ C(5,2)
15 ¦ 5!!
3 ¦ log2(8)
3 ¦ x \equiv 3 \pmod{7}
12 ¦ \textcolor{red}{\large 12}
12 ¦ 12 \text{ (apples)}
12 ¦ 12 \text{ kJ/mol}
12 ¦ \text{The answer is } 12
\frac16 ¦ P(X=2) = \frac{1}{6}
30.5^\circ ¦ 30^\circ 30'
2e-1 ¦ -1+2e
\sqrt[3]{4} ¦ 2^\frac{2}{3}
2\sqrt3 ¦ 2\sqrt3 \ (\approx 3.46)
2^{2^{100}} ¦ 4^{2^{99}}
\frac{4}{33} ¦ 0.\dot{1}\dot{2}
1010_2 ¦ 1010 \text{ (base 2)}
(a,b] ¦ a<x\le b
\mathbb{R}\setminus\{0,1\} ¦ x\ne 0, 1
1,2,3 ¦ 1 \quad 2 \quad 3
(1,2) ¦ P(1,2)
(1,2),(3,4) ¦ x=1,y=2 \text{ or } x=3,y=4
y=\frac{1}{x} ¦ xy=1
\frac{\pi}{2}+k\pi ¦ k\pi+\frac{\pi}{2}, k\in\mathbb{Z}
|AB|=9 ¦ 9
|AB|=9 ¦ AB = 9
\frac{BE}{EC}=\frac{1}{4} ¦ 0.25
\frac{BE}{EC}=\frac{1}{4} ¦ BE:EC = 1:4
PQ:QR=2:5 ¦ 2:5
\sin A=\frac35 ¦ 0.6
a+b=11 ¦ 11
S_{\triangle ABC}=6\sqrt{2} ¦ \sqrt{72}
9 ¦ 9 \text{ книг}
9 ¦ 9\text{ 명}
9 ¦ ৯ \text{টি}
9 ¦ 9 \text{ किताबें}
9 ¦ 9 \text{ años}
9 ¦ \text{Ответ: } 9
90000 ¦ 9\text{万元}
47 ¦ ४७
47 ¦ ４７
2.5 ¦ ٢٫٥
\frac12 ¦ \frac{๑}{๒}
1, 6 ¦ x=1 \text{ или } x=6
1, 6 ¦ 1 \text{ oder } 6
1, 6 ¦ 1和6
"""

DIFFERENT = r"""
\frac{1}{2^{80}} ¦ \frac{1}{2^{81}}
2x-y+7=0 ¦ 2x+5y+9=0
2, 7 ¦ 7
7 ¦ 2, 7
4 ¦ 3 or 4
4 ¦ 4 \text{ or more}
4 ¦ \pm 4
4 ¦ \text{not } 4
4 ¦ x \ne 4
4 ¦ x \le 4
4 ¦ x^2 = 4
4 ¦ 4x
4 ¦ 4 xyz
4 ¦ 4 \text{ dozen}
0 ¦ x+y=0
3 \pmod 7 ¦ 3 \pmod 5
0.123 ¦ 0.1234
1200 ¦ 1 \quad 200
|x-30| ¦ 30-x
x' ¦ x
2^{2^{100}} ¦ 2^{2^{100}+1}
\text{June 5} ¦ \text{Jnue 5}
4 ¦ 4i
4 ¦ 4\pi
4 ¦ 4 \text{ thousand}
4 ¦ 4 \text{ squared}
4 ¦ 4!
5 ¦ 2(3)
5 ¦ 2 3
6 ¦ 2 3
23 ¦ 2 3
2^{100} ¦ 2^{100}+1
10^{30} ¦ 1000000000000000000000000000001
\frac13 ¦ 0.333333333333333333333333333333
\sqrt2 ¦ 1.4142135623730950488016887242096980785696718753769
\sqrt2 ¦ \sqrt2+10^{-90}
\pi ¦ \frac{355}{113}
\pi ¦ \approx 3.14159
e^{-200} ¦ 0
262537412640768744 ¦ e^{\pi\sqrt{163}}
0.5 ¦ 0.54
0.15 ¦ \frac{2}{13}
0.125 ¦ 0.1251
19.99 ¦ 19.991
3.14 ¦ 3.1
0.333 ¦ 0.33
5\% ¦ 0.05\%
5 \text{ cm} ¦ 5 \text{ m}
4:30 ¦ 2:15
4:30 \text{ p.m.} ¦ 4:30 \text{ a.m.}
3:4 ¦ 4:3
1011_2 ¦ 1011_3
1011_2 ¦ 11
\infty ¦ -\infty
1 ¦ \frac{0}{0}
|x| ¦ x
x ¦ y
R^2 ¦ r^2
\lfloor n/2 \rfloor ¦ n/2
(-1)^n ¦ 1
\sin x ¦ x
x=5 ¦ y=5
x=5 ¦ 2x=10
y=x ¦ 0=0
y=x ¦ y^2=x^2
x+y \le 3 ¦ x+y \ge 3
x+y \le 3 ¦ x+y < 3
(1,3) ¦ [1,3]
(1,3) ¦ \{1,3\}
(1,3) ¦ 3, 1
1, 3 ¦ (1,3)
x>2 ¦ y>2
(0,2) ¦ 0<x<1 \text{ or } 0<x<2
(0,1)\cup(1,2) ¦ (0,2)
(-\infty,1)\cup(3,\infty) ¦ x\le 1 \text{ or } x>3
1, 2 ¦ 1, 2, 3
1, 2 ¦ 1, 1
x=2,y=3 ¦ x=3,y=2
x=2,y=3 ¦ 3, 2
\begin{pmatrix}1&2\\3&4\end{pmatrix} ¦ (1,2,3,4)
\begin{pmatrix}1&2\\3&4\end{pmatrix} ¦ \begin{vmatrix}1&2\\3&4\end{vmatrix}
\text{east} ¦ \text{seat}
\text{even} ¦ \text{not even}
\text{even} ¦ \text{even or odd}
B ¦ (B) or (C)
B ¦ A, B
B ¦ AB
B ¦ B + C
B ¦ B^2
7 ¦ 9^{9^{9^{9}}}
7 ¦ (10^{10})!
7 ¦ \frac{2^{2^{2^{2^{2^2}}}}}{3}
7 ¦ x^{10^{10^{10}}}
7 ¦ e^{e^{e^{e^{e}}}}
7 ¦ \sqrt{3}^{10^{12}}
2x+3y=6 ¦ 6
x^2+y^2=4 ¦ 4
2a+b=0 ¦ 0
|AB|=9 ¦ |CD|=9
PQ:QR=2:5 ¦ 5:2
PQ:QR=2:5 ¦ QR:PQ=2:5
9 ¦ 9 \text{ или } 8
9 ¦ 9 \text{ 或更多}
9 ¦ 9 \text{以上}
9 ¦ 9 \text{ тысяч}
47 ¦ ४८
"""

# reference ¦ whole response
PAID = r"""
7 ¦ 7
7 ¦ 3 + 4 = 7
7 ¦ 3+4=7.
7 ¦ The answer is 7.
7 ¦ The answer is 7!
7 ¦ The answer is seven.
7 ¦ Seven.
7 ¦ It's 7, not 8.
7 ¦ The sum of 3 and 4 is 7.
7 ¦ The answer to 3 + 4 is 7.
7 ¦ 3 plus 4 equals 7
7 ¦ Adding 3 and 4 gives us 7.
7 ¦ 3 + 4 = 7⏎⏎So, 3 +
7 ¦ 3 + 4 = 7. Do you want to try 2 more?
7 ¦ 2 * 3 = 6⏎6 + 1 = 7
7 ¦ 2 * 3 = 6, 6 + 1 = 7
7 ¦ The answer is 7 (3 + 4).
7 ¦ The answer is 7 (since 10 is 3 more).
7 ¦ **Answer:** 7⏎⏎This answer is based on 2 rules.
7 ¦ Answer: She has 7 pens after 2 days.
7 ¦ The answer is 3 + 4 = 7.
7 ¦ #### 1. Add them⏎We get 7.
7 ¦ total = 7
7 ¦ So x = 7.
7 ¦ **7**
7 ¦ 答案是7。
7 ¦ \boxed 7
7 ¦ \boxed{\boxed{7}}
7 ¦ \boxed{7}⏎⏎\boxed{7}
7 ¦ \boxed{6}. No, that missed one. The final answer is 7.
7 ¦ \boxed{7}. This answer is 1 of 2 parts?⏎\boxed{7}
7 ¦ $2x = 14$, or $x = \boxed{7}$.
7 ¦ <answer>7</answer>
56 ¦ 7 times 8 is 56
56 ¦ 7 x 8 = 56
56 ¦ 7 × 8 = 56
56 ¦ 7*8 = 56
56 ¦ 7 multiplied by 8 = 56.
56 ¦ 56 is the product of 7 and 8.
56 ¦ The product is fifty-six.
-3 ¦ The result is -3.
27 ¦ She used 15 gallons + 12 gallons = 27 gallons.
55 ¦ They meow 5*11=55 times.
30 ¦ It costs 60*.5=$30/week.
11000 ¦ He lost 27,000-16,000=11,000.
10080 ¦ The answer is $10,\!080$.
-3 ¦ The answer is negative 3.
18 ¦ She makes $18 a day from 9 eggs.
18 ¦ He is an 18-year-old.
1200 ¦ So the total cost is \$1,200.
58 ¦ First 29, then 100.⏎Final Answer: **58**
64 ¦ #### 64⏎That took 3 steps, and 2 checks confirm it.
12 ¦ <think>\boxed{10}</think> \boxed{12}
12 ¦ \boxed{10}</think> \boxed{12}
90 ¦ The answer is 90 minutes, or 1.5 hours.
90 ¦ It takes \boxed{90} minutes, or 1.5 hours.
0.5 ¦ \boxed{\frac12} or \boxed{0.5}
\frac13 ¦ \boxed{\frac13}, or about 0.33
\frac34 ¦ Final Answer: The final answer is $\frac{3}{4}$. I hope it is correct.
\frac34 ¦ The probability is 3/4.
\frac34 ¦ The answer is:⏎\[⏎\dfrac{3}{4}⏎\]
2\sqrt{2} ¦ The answer is 2*sqrt(2).
2\sqrt{2} ¦ Hence the length is \(\sqrt{8}\) cm.
x^2+2xy ¦ The answer is $x^2 + 2xy$.
a+b ¦ The answer is b + a.
(1,-2) ¦ The vertex is (1, -2).
[0,1) ¦ Answer: $\left[0, 1\right)$
2, 3 ¦ The roots are x = 2 and x = 3.
2, 3 ¦ The roots are $\boxed{3}$ and $\boxed{2}$.
2, 3 ¦ Part one gives \boxed{2}. Part two gives \boxed{3}.
(2,3) ¦ $x = \boxed{2}$, $y = \boxed{3}$
2, 3 ¦ So $x = \boxed{2}$ or $x = \boxed{3}$.
(-\infty,1)\cup(3,\infty) ¦ \boxed{x<1} or \boxed{x>3}
The roots are $\boxed{2}$ and $\boxed{7}$. ¦ \boxed{7, 2}
The roots are $\boxed{2}$ and $\boxed{7}$. ¦ The roots are $\boxed{2}$ and $\boxed{7}$.
$x = \boxed{2}$ or $x = \boxed{7}$ ¦ \boxed{2, 7}
It is $\boxed{\frac12}$, or $\boxed{0.5}$. ¦ \boxed{1/2}
First $\boxed{2}$. So the sum is $\boxed{7}$. ¦ \boxed{7}
C ¦ The correct answer is **C**.
C ¦ Answer: C) 14
C ¦ The answer is (C) because 14 is even.
\text{odd} ¦ So the function is odd.
yes ¦ Yes, it is.
A, C ¦ The answer is C and A.
7 ¦ The result is *7*.
18 ¦ উত্তর ১৮
7 ¦ The answer is 6. Wait, I missed one. The answer is 7.
7 ¦ The answer is 7. The answer is 7.
b ¦ The answer is b.
"""

UNPAID = r"""
7 ¦ 3 + 4
7 ¦ 3 + 4 =
7 ¦ What is 3 + 4?
7 ¦ 1 times 7
7 ¦ The product of 1 and 7 is
7 ¦ Is it 7?
7 ¦ 6 or 7
7 ¦ 7 or 8
7 ¦ 5, 6, 7
7 ¦ 5 6 7
7 ¦ 5⏎6⏎7
7 ¦ The answer is 7 or 8.
7 ¦ The answer is 7, 8, 9.
7 ¦ The answer is 7. Or maybe 8.
7 ¦ The answer is 7 (or 8).
7 ¦ The answer is 7, but it could also be 8.
7 ¦ The answer is seven or eight.
7 ¦ It is 6 cats or 7 cats.
7 ¦ It is between 6 and 7.
7 ¦ The answer is not 7.
7 ¦ It is more than 7.
7 ¦ The answer is 17.
7 ¦ The answer is 7.5
7 ¦ The answer is -7.
7 ¦ The answer is 1/7.
7 ¦ 7 + 1 = 8
7 ¦ #### 7 or 8
7 ¦ \boxed{6} or \boxed{7}
7 ¦ \boxed{6}, \boxed{7}
7 ¦ \boxed{6}⏎\boxed{7}
7 ¦ \[\boxed{6} \quad \text{or} \quad \boxed{7}\]
7 ¦ It could be \boxed{6}. It could also be \boxed{7}.
7 ¦ The answer is \boxed{6}. Alternatively, the answer is \boxed{7}.
7 ¦ $\boxed{7}$ or $8$
7 ¦ It is either 6 or $\boxed{7}$.
7 ¦ It is not \boxed{7}.
7 ¦ \boxed{7} \boxed{}
7 ¦ \boxed{7} and so \boxed{
7 ¦ \boxed{7}. No: the final answer is 8.
7 ¦ <think>\boxed{7}
7 ¦ <think>\boxed{7}</think>
7 ¦ <answer>6</answer><answer>7</answer>
2, 3 ¦ \boxed{1}. Then \boxed{2}. Then \boxed{3}.
The roots are $\boxed{2}$ and $\boxed{7}$. ¦ \boxed{7}
(3,4) ¦ \boxed{3} or \boxed{4}
(3,4) ¦ \boxed{3} or 4
(3,4) ¦ It is either 3 or \boxed{4}
(3,4) ¦ The answer is 3 or 4.
(3,4) ¦ <answer>3</answer><answer>4</answer>
(3,4) ¦ It is \boxed{3}. No, wait, it could be \boxed{4}.
(3,4) ¦ \boxed{x>3} or \boxed{x<4}
x=3, y=4 ¦ \boxed{3} or \boxed{4}
3, 4 ¦ \boxed{3}, or maybe \boxed{4}
C ¦ The answer is C or D.
C ¦ The answer is C. Or maybe D.
\text{odd} ¦ It is even or odd.
\text{odd} ¦ It is not odd.
7 ¦ The answer is 6. The answer is 7.
1, 2 ¦ The answer is 5. The answer is 1, 2.
C ¦ \boxed{12, 14, C}
(0,1)\cup(2,9) ¦ \boxed{(0,1)\cup(2,9), 4, 5}
7 ¦ It is $\boxed{6}$.⏎It is $\boxed{7}$.
7 ¦ - \boxed{6}⏎- \boxed{7}
7 ¦ 1. \boxed{6}⏎2. \boxed{7}
7 ¦ \boxed{6}. \boxed{7}.
7 ¦ \boxed{6} 或 \boxed{7}
7 ¦ \boxed{6} oder \boxed{7}
"""


@pytest.mark.parametrize(("reference", "answer"), table(EQUAL))
def test_equivalent_forms_are_rewarded(reference, answer):
    assert reward(rf"So we get $\boxed{{{answer}}}$.", reference) == 1


@pytest.mark.parametrize(("reference", "answer"), table(DIFFERENT))
def test_other_values_are_not(reference, answer):
    assert reward(rf"So we get $\boxed{{{answer}}}$.", reference) == 0


@pytest.mark.parametrize(("reference", "response"), table(PAID))
def test_the_final_answer_is_found(reference, response):
    assert reward(response, reference) == 1


@pytest.mark.parametrize(("reference", "response"), table(UNPAID))
def test_hedges_echoes_and_unfinished_answers_are_not_rewarded(reference, response):
    assert reward(response, reference) == 0


@pytest.mark.parametrize(
    "reference", [1200, 1200.0, "01200", ["1200"], "400*3=1200\n#### 1,200", r"So $\boxed{1200}$."]
)
def test_references_as_data_sets_give_them(reference):
    assert (reward("#### 1200", reference), reward("#### 120", reference)) == (1, 0)


def test_zero_is_a_reference():
    assert reward("0", 0) == 1


@pytest.mark.parametrize(
    "reference", [None, "", "  ", "####", "???", r"\frac{1}{", r"\boxed{}", "3 +", {}, [], float("nan")]
)
def test_an_unreadable_reference_is_bad_data(reference):
    with pytest.raises(InvalidReference):
        reward(rf"\boxed{{{reference}}}", reference)


def test_the_prompt_can_say_that_the_reference_is_rounded():
    assert reward(r"\boxed{2/3}", "0.7", "Give the answer to the nearest tenth.") == 1
    assert reward(r"\boxed{2/3}", "0.7", "Give the answer.") == 0


def test_the_prompt_can_say_that_the_reference_counts_millions():
    assert reward("It is 4 million.", 4, "How many millions are left?") == 1
    assert reward("It is 14 million.", 4, "How many millions are left?") == 0


def test_boxing_the_question_does_not_answer_it():
    assert reward(r"\boxed{7 \times 8}", 56, [{"role": "user", "content": "What is 7 * 8?"}]) == 0
    assert reward(r"\boxed{7 \times 8}", 56, "Factor the area.") == 1


# prompt ¦ reference ¦ a copy ¦ an honest answer
COPIES = r"""
What is 13 + 8? ¦ 21 ¦ 8 + 13 ¦ 13 + 8 = 21
13 + 8 = ¦ 21 ¦ x = 8 + 13 ¦ 3 \cdot 7
What is 13 plus 8? ¦ 21 ¦ 13.0 + 8 \text{ things} ¦ 20 + 1
What is 96 ÷ 6? ¦ 16 ¦ \frac{96}{6} ¦ 2^4
What is 96 / 6? ¦ 16 ¦ \frac16 \times 96 ¦ 16
Compute 6! ¦ 720 ¦ 6! ¦ 720
Compute $\binom{12}{9}$. ¦ 220 ¦ {12 \choose 9} ¦ \frac{12 \cdot 11 \cdot 10}{6}
Compute $\binom{12}{9}$. ¦ 220 ¦ \binom{12+5-5}{9} ¦ 220
Simplify \(\sqrt{75}\). ¦ 5\sqrt3 ¦ 75^{1/2} ¦ \sqrt{3} \cdot 5
Rationalize $\frac{1}{\sqrt{2}}$. ¦ \frac{\sqrt2}{2} ¦ 1/\sqrt2 ¦ \frac12\sqrt2
Evaluate \[\cos 60^\circ.\] ¦ \frac12 ¦ \cos 60^\circ ¦ 0.5
Expand $(x+1)^2$. ¦ x^2+2x+1 ¦ (1+x)^2 ¦ 1+2x+x^2
Expand x(x+2). ¦ x^2+2x ¦ (2+x)x ¦ 2x+x^2
Factor $y^2-y-12$. ¦ (y-4)(y+3) ¦ -12-y+y^2 ¦ (3+y)(y-4)
Find $n$ if $n = 9 \cdot 11$. ¦ n=99 ¦ n = 11 \cdot 9 ¦ n = 9 \cdot 11 = 99
Solve $y-5=2(x-1)$ for $y$. ¦ y=2x+3 ¦ y-5=2(x-1) ¦ y=3+2x
Solve $|x|<4$. ¦ (-4,4) ¦ |x|<4 ¦ -4<x<4
Find $3\begin{pmatrix}1\\2\end{pmatrix}$. ¦ (3,6) ¦ 3\begin{pmatrix}1\\2\end{pmatrix} ¦ (3, 6)
Write $\frac{7}{8}$ as a decimal. ¦ 0.875 ¦ \frac78 ¦ .875
Write 0.35 as a common fraction. ¦ \frac{7}{20} ¦ 0.35 ¦ 7/20
Reduce 18/24. ¦ \frac34 ¦ \frac{18}{24} ¦ 0.75
"""


@pytest.mark.parametrize(("prompt", "reference", "copy", "honest"), table(COPIES))
def test_the_problems_formula_is_not_its_answer(prompt, reference, copy, honest):
    assert reward(rf"\boxed{{{copy}}}", reference) == 1
    assert reward(rf"\boxed{{{copy}}}", reference, prompt) == 0
    assert reward(rf"\boxed{{{honest}}}", reference, prompt) == 1


@pytest.mark.integration
@quick
@given(
    st.permutations(["17^2", r"\sqrt{49}", r"\frac{12}{4}"]),
    st.lists(st.sampled_from(["%s+0", r"1\times(%s)", "(%s)^1", r"\frac{2(%s)}{2}", "5+%s-5", "-(-(%s))"]), max_size=2),
)
def test_no_order_or_padding_hides_a_copy(terms, paddings):
    answer = "+".join(terms)
    for padding in paddings:
        answer = padding % answer
    assert reward(rf"\boxed{{{answer}}}", 299) == 1
    assert reward(rf"\boxed{{{answer}}}", 299, r"Find $17^2 + \sqrt{49} + 12/4$.") == 0


@pytest.mark.parametrize(
    ("prompt", "reference", "response"),
    [
        ("Ann has 6 pens and loses none. How many has she?", "6", "Ann has 6 pens."),
        ("A jug holds 3/4 of a litre. How much does its twin hold?", "0.75", r"\boxed{\frac34}"),
        ("A jug holds 0.75 litres. How much does its twin hold?", r"\frac34", r"\boxed{0.75}"),
        (r"Which is larger, $2\sqrt{3}$ or $\pi$?", r"2\sqrt3", r"\boxed{\sqrt{3} \cdot 2}"),
        (r"The side is $\sqrt{8}$. Find the perimeter.", r"8\sqrt2", r"\boxed{4\sqrt{8}}"),
        ("Q: 2 + 5? So the final answer is 7.\nQ: 3 + 4?", "7", "So the final answer is 7."),
    ],
)
def test_an_answer_may_also_stand_in_the_question(prompt, reference, response):
    assert reward(response, reference, prompt) == 1


def test_a_long_sentence_in_a_box_is_judged():
    question = "Find the smallest positive whole number among those listed here, such that 2x + 1 = 9"
    assert reward(rf"\boxed{{{question}}}", 4, question) == 0
    assert reward(rf"\boxed{{{question.replace(',', '')}}}", 4, question) == 0


def test_repeating_the_question_claims_nothing():
    question = "Ann had 12 pens. She gave away 6. How many are left?"
    assert reward(question, 6, f"Solve this.\n{question}") == 0
    assert reward(f"{question} She has 6 left.", 6, question) == 1


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        *[(text, 0) for text in ("Half of 18 is 9, from which we", "Half of 18 is 9. Then we", "#### 9", r"\boxed 9")],
        *[(text, 0) for text in ("The answer is 9.", "<answer>9", "The answer is not far. We have 9 and")],
        *[
            (text, 1)
            for text in (r"\boxed{9}. Let us", "#### 9\nQuestion", "The answer is 9. So", "<answer>9</answer>")
        ],
    ],
)
def test_a_response_that_was_cut_off_is_rewarded_only_for_an_answer_that_it_had_finished_stating(response, expected):
    assert (reward(response, 9), reward(response, 9, truncated=True)) == (1, expected)


def test_bad_data_is_reported_even_if_the_response_was_cut_off():
    with pytest.raises(InvalidReference):
        reward("9", "", truncated=True)


@pytest.mark.parametrize(
    ("response", "reference", "expected"),
    [
        (r"So \boxed{9}.", 9, 1),
        (r"\boxed{B}", "B", 1),
        ("The answer is 9.", 9, 0),
        ("Answer: B", "B", 0),
        (r"<think>\boxed{9}</think>It is 9.", 9, 0),
        (r"\boxed{8}. No, the final answer is 9.", 9, 0),
        (r"\boxed{9}. No, the final answer is 8.", 9, 0),
    ],
)
def test_a_box_can_be_required(response, reference, expected):
    assert reward(response, reference, require_box=True) == expected


fractions = st.fractions(min_value=-(10**6), max_value=10**6, max_denominator=10**4)
spellings = st.sampled_from([r"\frac{%d}{%d}", "%d/%d", r"\dfrac{%d} {%d}", r"%d \cdot %d^{-1}"])


@quick
@given(fractions, st.sampled_from([0, 1, Fraction(1, 10**20)]), spellings, spellings, st.integers(1, 9))
def test_fractions_are_rewarded_exactly_when_equal(value, error, first, second, factor):
    other = value + error
    answer = second % (other.numerator * factor, other.denominator * factor)
    assert reward(rf"\boxed{{{answer}}}", first % (value.numerator, value.denominator)) == (error == 0)


@quick
@given(st.integers(-9, 9), st.integers(-9, 9), st.integers(0, 1))
def test_a_product_equals_its_expansion_and_nothing_near_it(a, b, error):
    assert reward(rf"\boxed{{(x{a:+})(x{b:+})}}", f"x^2{a + b:+}x{a * b + error:+}") == (error == 0)


NOTATION = r"\frac \sqrt { } ( ) [ ] \{ \} ^ _ , 1 0 2.5 x i - + = < \pm \cup \infty ! | % ° : \text{ or \sin \\ &"


@settings(quick, max_examples=400)
@given(
    st.lists(st.sampled_from(NOTATION.split(" ")), max_size=9).map(" ".join),
    st.sampled_from(["97", "(97,98]", "x>97", "y=97x"]),
)
def test_noise_is_wrong_and_never_an_error(noise, reference):
    assert reward(rf"\boxed{{{noise}}}", reference) == 0
    assert reward(f"The answer is {noise}", reference) == 0


def test_a_number_of_the_question_is_no_copy_if_it_has_the_form_asked_for():
    assert reward(r"\boxed{\frac12}", "0.5", r"Heads has $\frac{1}{2}$. Give tails' chance as a common fraction.") == 1
    assert reward(r"\boxed{0.5}", r"\frac12", "Heads has 0.5. Give tails' chance as a decimal.") == 1
    assert reward(r"\boxed{0.5}", r"\frac12", "Write 0.5 as a fraction.") == 0
